// The drawing pad. A stroke is a list of [x, y] points; a stroke of one point is a dot.

const LINE_WIDTH = 7; // canvas pixels

/** Calls `onStroke` with each completed stroke. Returns a function that redraws a list of strokes. */
export function createDrawingPad(canvas, onStroke) {
  const context = canvas.getContext("2d", { willReadFrequently: true });
  Object.assign(context, { lineWidth: LINE_WIDTH, lineCap: "round", lineJoin: "round" });
  let activeStroke = null;

  function drawStroke(points) {
    context.beginPath();
    context.arc(...points[0], LINE_WIDTH / 2, 0, 2 * Math.PI);
    context.fill();
    context.beginPath();
    for (const point of points) context.lineTo(...point);
    context.stroke();
  }

  function extendStroke(event) {
    const scale = canvas.width / canvas.clientWidth;
    activeStroke.push([event.offsetX * scale, event.offsetY * scale]);
    drawStroke(activeStroke.slice(-2));
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (!event.isPrimary || event.button) return;
    canvas.setPointerCapture(event.pointerId);
    activeStroke = [];
    extendStroke(event);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (activeStroke && event.isPrimary) extendStroke(event);
  });
  canvas.addEventListener("lostpointercapture", (event) => {
    if (!activeStroke || !event.isPrimary) return;
    const completedStroke = activeStroke;
    activeStroke = null;
    onStroke(completedStroke);
  });

  return function renderStrokes(strokes) {
    context.fillStyle = "white";
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.fillStyle = "black";
    for (const stroke of strokes) drawStroke(stroke);
    if (activeStroke) drawStroke(activeStroke);
  };
}
