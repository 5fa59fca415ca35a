// Whatever changes the state asks for a redraw, and each view then brings itself up to date.

const views = [];
let frame = null;

export const onRedraw = (draw) => views.push(draw);

export function redrawNow() {
  cancelAnimationFrame(frame);
  frame = null;
  for (const draw of views) draw();
}

export function redraw() {
  frame ??= requestAnimationFrame(redrawNow);
}
