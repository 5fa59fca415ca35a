// Line icons on a grid of 24, and buttons that carry them.

import { add } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const PATHS = {
  check: "m5 13 4.5 4.5L19 7",
  clip: "M17.5 8v7.5a5.5 5.5 0 0 1-11 0V6.7a3.7 3.7 0 0 1 7.4 0v8.6a1.9 1.9 0 0 1-3.8 0V8",
  close: "m6.5 6.5 11 11m0-11-11 11",
  copy: "M11 9h7q2 0 2 2v7q0 2-2 2h-7q-2 0-2-2v-7q0-2 2-2M5.5 15Q4 14.7 4 13V6q0-2 2-2h7q1.7 0 2 1.5",
  download: "M12 4v11m-4.5-4.5L12 15l4.5-4.5M5 19.5h14",
  file: "M13.5 3.5H6v17h12V8zv5H18",
  left: "m14.5 6.5-5.5 5.5 5.5 5.5",
  menu: "M4 7h16M4 12h16M4 17h10",
  pencil: "m4.5 19.5 1-4.5L16 4.5 19.5 8 9 18.5zM13.5 7l3.5 3.5",
  plus: "M12 5.5v13M5.5 12h13",
  redo: "M19.3 14a7.5 7.5 0 1 1-1.5-6.8L20 9.5m0-5v5h-5",
  right: "m9.5 6.5 5.5 5.5-5.5 5.5",
  sliders: "M4 8h8.5m5 0a2.5 2.5 0 1 0 0 .01H20M4 16h2.5m5 0a2.5 2.5 0 1 0 0 .01H20",
  stop: "M8 8h8v8H8z",
  trash: "M4.5 7h15M9.5 7V4.5h5V7m-8 0 1 12.5h9l1-12.5",
  up: "M12 18.5v-13m-6 6 6-6 6 6",
};

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", PATHS[name]);
  return svg;
}

export function addIconButton(parent, name, label, onClick) {
  const button = Object.assign(add(parent, "button", "icon"), { type: "button", title: label, ariaLabel: label });
  button.append(icon(name));
  button.addEventListener("click", onClick);
  return button;
}

/** Gives each element with `data-icon` its icon. */
export function drawIcons(root) {
  const bare = root.querySelectorAll("[data-icon]:not(:has(svg))");
  for (const element of bare) element.prepend(icon(element.dataset.icon));
}
