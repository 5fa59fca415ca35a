"""Endless varied prompts: the user's own, and patterns, filled with the model's words and what it wrote earlier."""

import random
import re
from collections import deque
from collections.abc import Iterable, Sequence

_REQUESTS = """\
Explain {word} to someone who has never heard of it.
What is the difference between {word} and {word}?
How does {word} affect {word}? Give examples.
Why do people care about {word}?
What are the advantages and drawbacks of {word}?
Give me {small} tips about {word}.
Describe the history of {word} in {name}.
What does science say about {word} and {word}?
I have a problem with my {word}. What should I do?
Make a plan for a week of learning about {word}.
Write an essay on {word} and {word}.
Write a story about {name}, who finds a {word}.
Write a poem about {word} and {word}.
Write an email to {name} about the {word}.
Write a news report about {name} {name} and a {word}.
Write an encyclopedia article about {name}.
Write a review of "The {name} {name}".
You are {name}, an expert on {word}. Introduce yourself, and say how you can help.
Who is {name} {name}?
Where is {name}, and what is it known for?
when did {name} first get a {word}
Write a {code} function that takes a list of {word}s and returns the {word}.
Write a {code} program that manages {word}s, and explain it.
How do I handle a {word} in {code}?
Give a JSON object that describes {small} {word}s.
{name} has {number} {word}s and gets {small} more every day. How many are there after {small} days?
One {word} costs ${small} and one {word} costs ${number}. What does {name} pay for {small} of each?
Of {number} {word}s, {small}0% are sold. How many are left? Think step by step.
Solve {small}x + {number} = {number}.
If every {word} is a {word}, and some {word}s are not, what follows? Explain your reasoning.""".splitlines()
_TASKS = [
    "{passage}\n\nGive the main points of this text.",
    "Write a short summary of the following.\n\n{passage}",
    "{passage}\n\nWhat does this say about {quoted}?",
    "Answer from the text below: why does {quoted} matter?\n\n{passage}",
    "Rewrite this more simply:\n{line}",
    "Correct any mistakes in this text:\n{line}",
    "Put this into {language}: {line}",
    "What does this mean in plain English? {line}",
]
_FIXED = {
    "code": ["Python", "Python", "Python", "JavaScript", "C++", "Java", "SQL", "Rust"],
    "language": ["French", "German", "Spanish", "Italian", "Chinese"],
}
_TASK_SHARE, _REMEMBERED = 0.35, 256
_OWN_SHARE = 0.75
_OWN_REPEATS = 4  # replies to each: more would be much alike, and the head would learn them by heart


class Prompts:
    def __init__(self, token_texts: Iterable[str], seed: int, own: Sequence[str] = ()) -> None:
        self._random = random.Random(seed)
        self._own = [prompt for _ in range(_OWN_REPEATS) for prompt in self._random.sample(own, len(own))]
        spelled = dict.fromkeys(text[1:] for text in token_texts if re.fullmatch(r" [A-Za-z][a-z]{3,}", text))
        # A token whose plural is one too is a whole word.
        words = [word for word in spelled if word.islower() and f"{word}s" in spelled]
        names = [word for word in spelled if word.lower() not in spelled and len(word) > 4]
        self._choices = _FIXED | {"word": words or [*spelled, "river"], "name": names or ["Paris"]}
        self._replies = deque[str](maxlen=_REMEMBERED)

    def remember(self, reply: str) -> None:
        if reply.split():
            self._replies.append(reply.strip())

    def next(self) -> str:
        if self._own and self._random.random() < _OWN_SHARE:
            return self._own.pop()
        choice = self._random.choice
        if self._replies and self._random.random() < _TASK_SHARE:
            passage = "\n\n".join(self._random.choices(self._replies, k=choice((1, 1, 2, 4))))
            line = choice([line for line in passage.splitlines() if line.strip()])
            quoted = max(self._random.choices(passage.split(), k=4), key=len)
            return choice(_TASKS).format(passage=passage, line=line, quoted=quoted, language=self._fill("language"))
        return re.sub(r"\{(\w+)\}", lambda blank: self._fill(blank[1]), choice(_REQUESTS))

    def _fill(self, blank: str) -> str:
        if blank in ("small", "number"):
            return str(self._random.randint(2, 9 if blank == "small" else 200))
        return self._random.choice(self._choices[blank])
