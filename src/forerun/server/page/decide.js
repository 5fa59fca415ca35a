// The Decide tab: asks its questions, and marks the answers stale once they no longer belong to the form.

import { addAnswer } from "./answers.js";
import { OVERFLOW, post } from "./api.js";
import { byId, setText, singleClick } from "./dom.js";
import { chosenModel, refreshModels } from "./models.js";
import { addQuestionFields, blankQuestion, requestQuestions } from "./questions.js";
import { onRedraw, redraw, redrawNow } from "./redraw.js";
import { load, save } from "./storage.js";

const form = load("decide") ?? { state: "", questions: [blankQuestion()], result: null };
let running = null; // the AbortController of the request
let wasStopped = false;

const snapshot = () => structuredClone({ state: form.state, questions: form.questions, model: chosenModel() });

function formChanged() {
  save("decide", form);
  redraw();
}

/** The server's messages name the fields and options of its API. */
function inThePagesTerms({ message, code }) {
  if (code === OVERFLOW) {
    const part = message.startsWith("state") ? "text is" : "text and questions are";
    return `The ${part} too long for the model's context. Use less, or start the server with a larger --ctx-size.`;
  }
  return message
    .replace(/^questions\.q(\d+)\S*/, "Question $1")
    .replace(/^questions\b/, "The questions")
    .replace(/^state\b/, "The text")
    .replace(", or lower rotations", "");
}

function drawAnswers() {
  byId("answers").replaceChildren();
  const { asked, answers } = form.result ?? {};
  asked?.questions.forEach((question, place) => addAnswer(byId("answers"), question, answers[`q${place + 1}`]));
}

async function decide() {
  if (running) return;
  running = new AbortController();
  wasStopped = false;
  byId("decision-problem").textContent = "";
  redrawNow();
  try {
    const asked = snapshot();
    const body = JSON.stringify({ ...asked, questions: requestQuestions(asked.questions) });
    const { model, answers } = await post("v1/systemone", body, running.signal);
    form.result = { asked, model, answers };
    drawAnswers();
    byId("results").scrollIntoView({ block: "nearest" });
  } catch (error) {
    wasStopped = running.signal.aborted;
    if (!wasStopped) byId("decision-problem").textContent = inThePagesTerms(error);
    refreshModels();
  }
  running = null;
  if (document.activeElement === byId("stop-deciding")) byId("ask").focus();
  formChanged();
}

function status() {
  if (running) return "Deciding…";
  if (wasStopped) return "You stopped this decision.";
  return form.result ? `Answered by ${form.result.model}` : "The answers will appear here.";
}

onRedraw(() => {
  if (byId("decide").hidden) return;
  const isStale = Boolean(form.result) && JSON.stringify(form.result.asked) !== JSON.stringify(snapshot());
  byId("stale").hidden = !isStale || Boolean(running);
  byId("answers").classList.toggle("stale", isStale);
  byId("stop-deciding").hidden = !running;
  byId("ask").ariaDisabled = Boolean(running); // `disabled` would drop the focus
  setText(byId("decision-status"), status());
});

byId("state").value = form.state;
byId("state").addEventListener("input", ({ target }) => {
  form.state = target.value;
  formChanged();
});
byId("add-question").addEventListener("click", () => {
  form.questions.push(blankQuestion());
  addQuestionFields(form.questions, form.questions.at(-1), formChanged).focus();
  formChanged();
});
byId("decision").addEventListener("submit", (event) => {
  event.preventDefault();
  decide();
});
byId("stop-deciding").addEventListener("click", singleClick(() => running?.abort()));
document.addEventListener("keydown", (event) => event.key === "Escape" && !byId("decide").hidden && running?.abort());
for (const question of form.questions) addQuestionFields(form.questions, question, formChanged);
drawAnswers();
