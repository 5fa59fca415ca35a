// The questions of a decision: their fields, and their form in a request.

import { add, byId, fromTemplate, singleClick } from "./dom.js";
import { addIconButton, drawIcons } from "./icons.js";

const MOST_OPTIONS = { noul: 0, choice: 255, score: 10 };
const blankOption = () => ({ name: "", description: "" });

export const blankQuestion = () => ({ instructions: "", kind: "noul", options: [blankOption(), blankOption()] });

/** Those that are filled in, without stray spaces. */
export function optionsOf({ kind, options }) {
  const trimmed = options.map(({ name, description }) => ({ name: name.trim(), description: description.trim() }));
  return trimmed.filter(({ name, description }) => name || (kind === "choice" && description));
}

function complaintAbout(question) {
  if (!question.instructions.trim()) return "is empty. Write it, or remove it.";
  if (question.kind === "noul") return null;
  const noun = question.kind === "score" ? "levels" : "options";
  const names = optionsOf(question).map((option) => option.name);
  const repeated = names.find((name, place) => names.indexOf(name) < place);
  if (names.includes("")) return "has a description without an option. Name that option.";
  if (names.length < 2) return `needs at least two ${noun}.`;
  if (names.length > MOST_OPTIONS[question.kind]) return `may have at most ${MOST_OPTIONS[question.kind]} ${noun}.`;
  return repeated ? `has “${repeated}” twice. Give its ${noun} different names.` : null;
}

function criteriaOf(question) {
  const options = optionsOf(question);
  if (question.kind === "score") return options.map((option) => option.name);
  if (question.kind === "noul") return undefined;
  return Object.fromEntries(options.map(({ name, description }) => [name, description || null]));
}

/** The request's `questions`, named q1, q2 and so on. Throws what the user should mend. */
export function requestQuestions(questions) {
  if (!questions.length) throw new Error("Add a question first.");
  const entries = questions.map((question, place) => {
    const complaint = complaintAbout(question);
    if (complaint) throw new Error(`Question ${place + 1} ${complaint}`);
    const { kind, instructions } = question;
    return [`q${place + 1}`, { type: kind, instructions, criteria: criteriaOf(question) }];
  });
  return Object.fromEntries(entries);
}

function bind(field, record, key, onChange) {
  field.value = record[key];
  field.addEventListener("input", () => {
    record[key] = field.value;
    onChange();
  });
}

function addOptionRow(parent, question, option, onChange) {
  const row = add(parent, "div", "row");
  const place = question.options.indexOf(option) + 1;
  const isLevel = question.kind === "score";
  const label = `${isLevel ? "Level" : "Option"} ${place}`;
  const placeholder = isLevel && place === 1 ? `${label}, the lowest` : label;
  bind(Object.assign(add(row, "input"), { ariaLabel: label, placeholder }), option, "name", onChange);
  if (!isLevel) {
    const names = { ariaLabel: `Description ${place}`, placeholder: "Description" };
    bind(Object.assign(add(row, "input"), names), option, "description", onChange);
  }
  return [row, label];
}

/** Adds the fields of one of `questions`. They write to it, and then call `onChange`. */
export function addQuestionFields(questions, question, onChange) {
  const { root, instructions, kind, options, addOption } = fromTemplate("question");

  function drawOptions() {
    options.replaceChildren();
    options.hidden = question.kind === "noul";
    addOption.hidden = question.options.length >= MOST_OPTIONS[question.kind];
    addOption.lastChild.textContent = question.kind === "score" ? "Add a level" : "Add an option";
    for (const option of options.hidden ? [] : question.options) {
      const [row, label] = addOptionRow(options, question, option, onChange);
      addIconButton(row, "close", `Remove ${label.toLowerCase()}`, singleClick(() => removeOption(option)));
    }
  }

  function optionsChanged() {
    drawOptions();
    onChange();
  }

  function removeOption(option) {
    question.options.splice(question.options.indexOf(option), 1);
    optionsChanged();
    addOption.focus();
  }

  function removeQuestion() {
    questions.splice(questions.indexOf(question), 1);
    root.remove();
    byId("add-question").focus();
    onChange();
  }

  bind(instructions, question, "instructions", onChange);
  bind(kind, question, "kind", optionsChanged);
  addOption.addEventListener("click", () => {
    question.options.push(blankOption());
    optionsChanged();
    options.lastChild.firstChild.focus();
  });
  options.before(addIconButton(root, "trash", "Remove the question", singleClick(removeQuestion)));
  drawIcons(root);
  drawOptions();
  byId("questions").append(root);
  return instructions;
}
