// The page's state. States are immutable, so undo restores the previous object.
//
// classes: [{ id, name, examples: [{ name, digest }] }], persisted in localStorage
// strokes, file: the query, either drawn or an uploaded { name, digest }

const STORAGE_KEY = "reptile.classes";
const undoStack = [];

export const EMPTY_QUERY = { strokes: [], file: null };
export const stateEvents = new EventTarget();
export const createClass = (name) => ({ id: crypto.randomUUID(), name, examples: [] });
const loadClasses = () => JSON.parse(localStorage.getItem(STORAGE_KEY));

export let state = { ...EMPTY_QUERY, classes: loadClasses() ?? ["Class 1", "Class 2"].map(createClass) };

function setState(nextState) {
  const haveClassesChanged = nextState.classes !== state.classes;
  state = nextState;
  if (haveClassesChanged) localStorage.setItem(STORAGE_KEY, JSON.stringify(state.classes));
  stateEvents.dispatchEvent(new Event("change"));
}

/** Replaces some fields of the state, as one undoable step. */
export function updateState(fields) {
  undoStack.push(state);
  setState({ ...state, ...fields });
}

export const canUndo = () => undoStack.length > 0;

export function undoChange() {
  if (canUndo()) setState(undoStack.pop());
}

/** Returns the classes, with the fields from `getFields(entry)` replaced in class `id`. */
export function editClass(id, getFields) {
  return state.classes.map((entry) => (entry.id === id ? { ...entry, ...getFields(entry) } : entry));
}

/** Concatenates two lists of examples, keeping one example for each digest. */
export function mergeExamples(examples, newExamples) {
  const examplesByDigest = new Map([...examples, ...newExamples].map((example) => [example.digest, example]));
  return [...examplesByDigest.values()];
}

export const normalizeName = (name) => name.normalize().replace(/\s+/g, " ").trim();

export function generateDefaultName() {
  let number = state.classes.length + 1;
  while (state.classes.some((entry) => entry.name === `Class ${number}`)) number++;
  return `Class ${number}`;
}

/** Returns whether a class has neither examples nor a name that the user chose. */
export const isPlaceholderClass = ({ name, examples }) => !examples.length && /^Class \d+$/.test(name);

// Another tab changed the classes. Restoring an older state here would overwrite its change.
addEventListener("storage", () => {
  undoStack.length = 0;
  setState({ ...state, classes: loadClasses() ?? [] });
});
