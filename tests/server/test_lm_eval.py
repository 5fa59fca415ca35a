"""lm-eval scores the server as it scores transformers."""

import json
import os
import random
import subprocess
import sys

import pytest

from support.serving import serving

pytest.importorskip("lm_eval")


def write_tasks(folder):
    rng, questions = random.Random(0), []
    for _ in range(40):
        a, b = rng.randrange(2, 30), rng.randrange(2, 10)
        choices = rng.sample([str(a + b + error) for error in (-1, 0, 1, 10)], 4)
        questions.append({"text": f"{a} + {b} =", "choices": choices, "answer": choices.index(str(a + b))})
    (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, questions)))
    data = {"data_files": {"test": str(folder / "sums.jsonl")}}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "text"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[answer]}}",
            "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
            "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))


def evaluate(folder, back_end, arguments):
    command = [sys.executable, "-m", "lm_eval", "--model", back_end, "--model_args", arguments, "--device", "cpu"]
    command += [
        "--tasks",
        "choose,write",
        "--include_path",
        folder,
        "--log_samples",
        "--output_path",
        folder / back_end,
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder), "no_proxy": "*"}
    subprocess.run(command, env=os.environ | offline, check=True)
    [results], [samples] = (list((folder / back_end).rglob(name)) for name in ("results_*", "samples_choose_*"))
    scores = json.loads(results.read_text())["results"]
    logprobs = [
        float(each[0]) for line in samples.read_text().splitlines() for each in json.loads(line)["filtered_resps"]
    ]
    return (scores["choose"]["acc,none"], scores["write"]["exact_match,none"]), logprobs


def test_real_scores_equal_those_of_the_hf_back_end(smollm, tmp_path):
    write_tasks(tmp_path)
    scores, logprobs = evaluate(tmp_path, "hf", f"pretrained={smollm},dtype=float32")
    with serving(smollm) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        served = evaluate(tmp_path, "local-completions", f"model={smollm},base_url={url},num_concurrent=4")
    assert served == (scores, pytest.approx(logprobs, abs=0.05))
    assert min(scores) > 0
