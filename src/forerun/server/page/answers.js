// Shows the answer to one question of a decision.

import { add } from "./dom.js";
import { optionsOf } from "./questions.js";

const LEADING_NUMBER = /^[-+]?\d+(\.\d+)?(?=$|[\s:%)=]|\.\s)/;
const percent = (share) => `${(100 * share).toFixed(1)}%`;

/** Pairs of a name and a probability, in the user's order. */
function rowsOf(question, answer) {
  if (question.kind === "noul") return [["Yes", answer.noul], ["No", 1 - answer.noul]];
  const keyOf = (name, place) => (question.kind === "score" ? place : name);
  return optionsOf(question).map(({ name }, place) => [name, answer.probabilities[keyOf(name, place)]]);
}

/** The API counts levels from 0. Here they count as their own numbers if all have one, and otherwise from 1. */
function scoreOf(rows) {
  const numbers = rows.map(([name]) => Number(name.match(LEADING_NUMBER)?.[0]));
  const isNumbered = numbers.every(Number.isFinite) && new Set(numbers).size === numbers.length;
  const values = isNumbered ? numbers : rows.map((_, place) => place + 1);
  const mean = rows.reduce((sum, [, probability], place) => sum + probability * values[place], 0);
  const end = (place) => (isNumbered ? values.at(place) : `${values.at(place)} (${rows.at(place)[0]})`);
  return { verdict: mean.toFixed(2), scale: `on a scale from ${end(0)} to ${end(-1)}` };
}

export function addAnswer(parent, question, answer) {
  const rows = rowsOf(question, answer);
  const best = rows.reduce((a, b) => (b[1] > a[1] ? b : a));
  const { verdict, scale } = question.kind === "score" ? scoreOf(rows) : { verdict: best[0] };
  const card = add(parent, "article", "card answer");
  add(card, "h3", "", question.instructions);
  const headline = add(card, "p", "verdict");
  add(headline, "strong", "", verdict);
  if (scale) add(headline, "span", "note", ` ${scale}`);
  for (const row of rows) {
    const [name, probability] = row;
    const line = add(card, "label", row === best ? "option chosen" : "option");
    add(line, "span", "", name);
    add(line, "meter").value = probability;
    add(line, "span", "", percent(probability));
  }
  const notes = [
    answer.confidence !== undefined && `Confidence ${answer.confidence.toFixed(2)}`,
    answer.label_mass !== undefined && `${percent(answer.label_mass)} of the model's answer was an option`,
  ];
  add(card, "p", "note", notes.filter(Boolean).join(" · "));
}
