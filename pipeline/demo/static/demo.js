// The page: event handlers, and rendering of the state and the prediction.

import { acquireImageCache, getThumbnailUrl, inferLabels, postSupportSet, restoreUploads, uploadImage } from "./api.js";
import { createDrawingPad } from "./pad.js";
import {
  EMPTY_QUERY,
  canUndo,
  createClass,
  editClass,
  generateDefaultName,
  isPlaceholderClass,
  mergeExamples,
  normalizeName,
  state,
  stateEvents,
  undoChange,
  updateState,
} from "./state.js";

const IGNORED_PATH = /(^|\/)(\.|__MACOSX|Thumbs\.db)/;
const MAX_LISTED_ERRORS = 3;

const $ = (selector, parent = document) => parent.querySelector(selector);
const cloneTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const hasQuery = () => Boolean(state.file || state.strokes.length);
const showError = (message) => $("#error").replaceChildren(message);
const showStatus = (...nodes) => $("#status").replaceChildren(...nodes);

/** Adds a listener whose errors are displayed, and which ignores the second click of a double click. */
function addAction(element, eventType, handleEvent) {
  element.addEventListener(eventType, async (event) => {
    if (event.detail > 1) return;
    showError("");
    try {
      await handleEvent(event);
    } catch (error) {
      showError(error.message);
    }
  });
}

// Images

const canvas = $("canvas");
const renderStrokes = createDrawingPad(canvas, (stroke) => {
  showError("");
  updateState({ strokes: [...state.strokes, stroke] });
});

/** Returns the query's { name, digest }, uploading it first if it is a drawing. */
async function getQueryImage() {
  if (state.file) return state.file;
  const digest = await uploadImage(await new Promise((resolve) => canvas.toBlob(resolve)));
  return { name: `drawing-${digest.slice(0, 8)}.png`, digest };
}

/** Returns { path, example } for each file that the server accepts, and displays the errors of the rest. */
async function uploadFiles(files) {
  const uploads = [];
  const errors = [];
  for (const [index, file] of files.entries()) {
    showStatus(`Reading ${index + 1} of ${files.length}…`);
    try {
      const digest = await uploadImage(file);
      uploads.push({ path: file.webkitRelativePath, example: { name: file.name, digest } });
    } catch (error) {
      errors.push(`${file.name}: ${error.message}`);
    }
  }
  if (errors.length) {
    showError(`Skipped ${errors.length} of ${files.length}. ${errors.slice(0, MAX_LISTED_ERRORS).join(" ")}`);
  }
  return uploads;
}

/** Calls `handleFiles` with the files that are selected through `input`, or dropped on `dropArea`. */
function addFileAction(input, dropArea, handleFiles) {
  input.previousElementSibling.addEventListener("click", () => input.click());
  addAction(input, "change", async () => {
    const files = [...input.files];
    input.value = "";
    await handleFiles(files);
  });
  if (dropArea) addAction(dropArea, "drop", (event) => handleFiles([...event.dataTransfer.files]));
}

async function importDirectory(files) {
  const visibleFiles = files.filter((file) => !IGNORED_PATH.test(file.webkitRelativePath));
  visibleFiles.sort((first, second) => (first.webkitRelativePath < second.webkitRelativePath ? -1 : 1));
  const uploads = await uploadFiles(visibleFiles);
  if (!uploads.length) return requestPrediction();
  const labelsByPath = await inferLabels(uploads.map(({ path }) => path)).finally(requestPrediction);
  const labeledUploads = uploads.filter(({ path }) => labelsByPath[path]);
  const retainedClasses = state.classes.filter((entry) => !isPlaceholderClass(entry));
  const classesByName = new Map(retainedClasses.map((entry) => [entry.name, entry]));
  for (const [name, group] of Map.groupBy(labeledUploads, ({ path }) => normalizeName(labelsByPath[path]))) {
    const entry = classesByName.get(name) ?? createClass(name);
    const newExamples = group.map(({ example }) => example);
    classesByName.set(name, { ...entry, examples: mergeExamples(entry.examples, newExamples) });
  }
  updateState({ classes: [...classesByName.values()] });
}

// Classes

const classViews = new Map(); // by class ID; updated in place, to preserve focus and pending clicks

function createClassView(id) {
  const card = cloneTemplate("#class-template");
  const addButton = createElement("button");
  const nameInput = $(".name", card);
  const appendExamples = (examples) => editClass(id, (entry) => ({ examples: mergeExamples(entry.examples, examples) }));
  addAction(addButton, "click", async () => {
    const example = await getQueryImage();
    updateState({ classes: appendExamples([example]), ...EMPTY_QUERY });
  });
  addFileAction($("[type=file]", card), card, async (files) => {
    const uploads = await uploadFiles(files);
    updateState({ classes: appendExamples(uploads.map(({ example }) => example)) });
  });
  addAction($(".remove", card), "click", () => {
    updateState({ classes: state.classes.filter((entry) => entry.id !== id) });
    $("#undo").focus({ preventScroll: true });
  });
  addAction(nameInput, "change", () => renameClass(id, nameInput));
  nameInput.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.isComposing) nameInput.blur();
  });
  return { card, addButton, renderedEntry: null };
}

function renameClass(id, nameInput) {
  const name = normalizeName(nameInput.value);
  nameInput.value = state.classes.find((entry) => entry.id === id).name; // remains if `name` is invalid
  if (!name) throw new Error("A class name cannot be empty.");
  if (state.classes.some((entry) => entry.name === name && entry.id !== id)) {
    throw new Error(`A class named ${name} already exists.`);
  }
  updateState({ classes: editClass(id, () => ({ name })) });
}

function renderClass(view, entry) {
  const { card, addButton, renderedEntry } = view;
  const { id, name, examples } = entry;
  addButton.disabled = !hasQuery();
  if (renderedEntry === entry) return;
  view.renderedEntry = entry;
  addButton.textContent = `Add to ${name}`;
  Object.assign($(".name", card), { value: name, ariaLabel: `Name of ${name}` });
  $(".select-files", card).ariaLabel = `Add files to ${name}`;
  $(".remove", card).ariaLabel = `Remove ${name}`;
  $(".count", card).textContent = examples.length
    ? `${examples.length} example${examples.length > 1 ? "s" : ""}`
    : "No examples yet. Add a drawing, or drop files here.";
  if (renderedEntry?.examples !== examples) {
    $(".examples", card).replaceChildren(...examples.map((example) => createThumbnail(id, example)));
  }
  card.querySelectorAll(".example button").forEach((button, index) => {
    button.ariaLabel = `Remove example ${index + 1} of ${name}`;
  });
}

function createThumbnail(classId, example) {
  const element = cloneTemplate("#example-template");
  Object.assign($("img", element), { src: getThumbnailUrl(example.digest), alt: example.name, title: example.name });
  addAction($("button", element), "click", () => {
    const removeExample = (entry) => ({ examples: entry.examples.filter((other) => other !== example) });
    updateState({ classes: editClass(classId, removeExample) });
  });
  return element;
}

/** Replaces the children of `parent` only if they differ, because replacing them drops the focus. */
function updateChildren(parent, children) {
  const isUnchanged =
    children.length === parent.children.length && children.every((child, index) => child === parent.children[index]);
  if (!isUnchanged) parent.replaceChildren(...children);
}

function renderPage() {
  const views = state.classes.map((entry) => {
    if (!classViews.has(entry.id)) classViews.set(entry.id, createClassView(entry.id));
    const view = classViews.get(entry.id);
    renderClass(view, entry);
    return view;
  });
  updateChildren($("#classes"), views.map((view) => view.card));
  updateChildren($("#add-buttons"), views.map((view) => view.addButton));
  renderStrokes(state.strokes);
  canvas.hidden = Boolean(state.file); // an uploaded query is never drawn on
  $("#query-image").hidden = !state.file;
  if (state.file) $("#query-image").src = getThumbnailUrl(state.file.digest);
  $("#undo").disabled = !canUndo();
  requestPrediction();
}

// Predictions

const downloadButtons = document.querySelectorAll("[data-path]");
let isRequestPending = false;

/** Sends one request at a time, and repeats it if the state changed while it was pending. */
async function requestPrediction() {
  const requestedState = state;
  const canFit = state.classes.filter((entry) => entry.examples.length).length > 1;
  $("#ranking").replaceChildren();
  for (const button of downloadButtons) button.disabled = !canFit;
  if (!canFit) return showStatus("Add an example to at least two classes.");
  if (!hasQuery()) return showStatus("Draw a query, or select a file.");
  showStatus("Predicting… Fitting new examples can take a minute.");
  if (isRequestPending) return;
  isRequestPending = true;
  const result = await getQueryImage()
    .then(({ digest }) => postSupportSet("/prediction", requestedState.classes, digest))
    .then((response) => response.json())
    .catch((error) => ({ error }));
  isRequestPending = false;
  if (requestedState !== state) return requestPrediction();
  if (result.error) {
    showError(result.error.message);
    return showStatus();
  }
  renderPrediction(result);
}

function renderPrediction({ label, probability, match, top, model, adapted }) {
  const method = `Model: ${model}${adapted ? ", fine-tuned on your examples" : ""}.`;
  showStatus(
    createElement("bdi", { textContent: match ? label : "None of these" }),
    match ? ` ${formatPercent(probability)} ` : " ",
    createElement("span", { className: "muted", textContent: method }),
  );
  $("#ranking").replaceChildren(...top.map(createProbabilityBar));
}

function createProbabilityBar([name, probability]) {
  const row = cloneTemplate("#bar-template");
  $("bdi", row).textContent = name;
  $("span", row).textContent = formatPercent(probability);
  Object.assign($("meter", row), { value: probability, ariaLabel: name });
  return row;
}

// Initialization

addFileAction($("#query [type=file]"), $("#query"), async (files) => {
  const [upload] = await uploadFiles(files.slice(0, 1));
  updateState({ ...EMPTY_QUERY, file: upload?.example });
});
addFileAction($("#directory"), null, importDirectory);
for (const eventType of ["dragover", "drop"]) {
  document.addEventListener(eventType, (event) => event.preventDefault()); // or the browser opens the file
}
$("#undo").addEventListener("click", undoChange);
addAction($("#clear"), "click", () => updateState(EMPTY_QUERY));
addAction($("#add-class"), "click", () => {
  const entry = createClass(generateDefaultName());
  updateState({ classes: [...state.classes, entry] });
  const nameInput = $(".name", classViews.get(entry.id).card);
  nameInput.focus();
  nameInput.select();
});
addEventListener("keydown", (event) => {
  const isUndoShortcut = (event.ctrlKey || event.metaKey) && event.key === "z";
  if (isUndoShortcut && !event.target.matches("input")) undoChange();
});
for (const button of downloadButtons) {
  addAction(button, "click", async () => {
    showStatus(`Creating ${button.dataset.name}…`);
    const response = await postSupportSet(button.dataset.path, state.classes).finally(requestPrediction);
    createElement("a", { href: URL.createObjectURL(await response.blob()), download: button.dataset.name }).click();
  });
}

const digests = state.classes.flatMap((entry) => entry.examples.map((example) => example.digest));
await acquireImageCache(digests);
await restoreUploads(digests).catch((error) => showError(error.message));
stateEvents.addEventListener("change", renderPage);
renderPage();
