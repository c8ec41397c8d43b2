// Drawing pictures on canvases: whole or close up, with a patch outlined or a similarity map.

import { fill, h, retryButton } from "./dom.js";

const SIDE = 400; // canvas pixels, enough for a dense screen
const ENLARGED_SIDE = 1200;
const decoded = new WeakMap();

// The file in an input or an exemplar.
export function bytesOf({ image }) {
  const text = atob(image);
  return new Blob([new Uint8Array(text.length).map((_, index) => text.charCodeAt(index))]);
}

// Its `image` may be a reduced preview. `width` and `height` are those that boxes refer to.
function picture(holder) {
  const decode = async () => {
    const source = holder.preview ? await holder.preview() : holder;
    const image = await createImageBitmap(bytesOf(source));
    return { image, width: source.width ?? image.width, height: source.height ?? image.height };
  };
  if (!decoded.has(holder)) {
    decoded.set(holder, decode());
    decoded.get(holder).catch(() => decoded.delete(holder));
  }
  return decoded.get(holder);
}

// `marks` may have a `box` and a `map`, in the picture's own pixels, and `close` to zoom in on the box.
export function view(holder, description, marks = {}, side = SIDE) {
  const canvas = h("canvas", { width: side, height: side, role: "img", "aria-label": description });
  picture(holder).then((found) => draw(canvas, found, marks, side), () => {});
  return canvas;
}

// A view that fills the window when it is pressed, or a placeholder if there is no picture.
export function enlargeable(holder, description, marks) {
  const place = h("span.picture");
  const load = () => {
    const onclick = () => enlarge(view(holder, description, marks, ENLARGED_SIDE), description);
    fill(place, h("button", { type: "button", title: "Enlarge", onclick }, view(holder, description, marks)));
    picture(holder).catch((error) => fill(place, h("span.unshown", {}, "No picture", retryButton(error, load))));
  };
  load();
  return place;
}

function enlarge(canvas, description) {
  const close = () => dialog.close();
  const dialog = h(
    "dialog.enlarged",
    { "aria-label": description, onclick: close, onclose: () => dialog.remove() },
    canvas,
    h("div.heading", {}, description, h("button", { type: "button" }, "Close")),
  );
  document.body.append(dialog);
  dialog.showModal();
}

export const figure = (canvas, caption) => h("figure", {}, canvas, h("figcaption", {}, caption));

function draw(canvas, { image, ...whole }, { box, map, close }, side) {
  const region = close && box ? around(box, whole) : { x: 0, y: 0, ...whole };
  const zoom = side / Math.max(region.width, region.height);
  canvas.width = Math.max(1, region.width * zoom);
  canvas.height = Math.max(1, region.height * zoom);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // as the model sees transparency
  context.fillRect(0, 0, side, side);
  context.scale(zoom, zoom);
  context.translate(-region.x, -region.y);
  context.imageSmoothingEnabled = SIDE / Math.max(region.width, region.height) < 5; // show a tiny image's pixels sharply
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, whole.width, whole.height);
  context.imageSmoothingEnabled = true;
  if (map) {
    context.globalCompositeOperation = "saturation"; // to grey, so that all colour is the map's
    context.fillRect(0, 0, whole.width, whole.height);
    context.globalCompositeOperation = "source-over";
    context.drawImage(heatMap(map), 0, 0, whole.width, whole.height);
  }
  for (const [colour, width] of box ? [["#000", 11], ["#ffd400", 7]] : []) {
    context.strokeStyle = colour;
    context.lineWidth = (width * Math.sqrt(side / SIDE)) / zoom;
    context.strokeRect(box.x, box.y, box.width, box.height);
  }
  canvas.dataset.drawn = "";
}

// A square with enough of the surroundings to recognise the part.
function around(box, whole) {
  const side = Math.min(1.6 * Math.max(box.width, box.height), whole.width, whole.height);
  const start = (from, size, end) => Math.min(Math.max(from + (size - side) / 2, 0), end - side);
  const [x, y] = [start(box.x, box.width, whole.width), start(box.y, box.height, whole.height)];
  return { x, y, width: side, height: side };
}

// Dark blue up to the median similarity, and from there to amber at the best.
function heatMap({ width, height, values }) {
  const sorted = [...values].sort((a, b) => a - b);
  const [middle, best] = [sorted[sorted.length >> 1], sorted.at(-1)];
  const [cold, warm] = [[11, 39, 88, 165], [255, 176, 0, 165]];
  const cells = new ImageData(width, height);
  values.forEach((value, index) => {
    const warmth = Math.max(0, (value - middle) / (best - middle || 1));
    cells.data.set(cold.map((c, i) => c + warmth * (warm[i] - c)), 4 * index);
  });
  const canvas = h("canvas", { width, height });
  canvas.getContext("2d").putImageData(cells, 0, 0);
  return canvas;
}
