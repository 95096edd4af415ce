"""Label reviews through an OpenAI-compatible endpoint: preview, run, interrupt, look at what is there, and finish.

    OPENAI_BASE_URL=http://localhost:8000/v1 OPENAI_API_KEY=none python examples/label_text.py labelled --model NAME

Needs `openai`. It makes one request a row, however often it is interrupted or run again.
"""

import argparse
import itertools
import signal

import openai

import mapper

PROMPT = "Is this review positive or negative? Answer with that one word."
SUBJECTS = ["plot", "acting", "music", "ending", "dialogue", "pace", "camera work", "cast"]
VERDICTS = ["good", "dull", "surprisingly good", "a mess", "far too long"]


class Labeller:
    def __init__(self, model):
        # The job does the retrying, so that a wait holds back all workers, and each try counts towards the rate.
        self.client, self.model = openai.AsyncOpenAI(max_retries=0), model

    async def __call__(self, row):
        messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": row["text"]}]
        completion = await self.client.chat.completions.create(model=self.model, messages=messages)
        return {"label": completion.choices[0].message.content.strip(" .\n").lower()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--model", required=True)
parser.add_argument("--rows", type=int, default=200)
parser.add_argument("--rate", default="10/s")
parser.add_argument("--interrupt-after", type=float, default=8, help="seconds")
arguments = parser.parse_args()

pairs = itertools.islice(itertools.cycle(itertools.product(SUBJECTS, VERDICTS)), arguments.rows)
reviews = {
    "text": [f"In episode {n} the {subject} was {verdict}." for n, (subject, verdict) in enumerate(pairs)]
}
options = {
    "fn_kwargs": {"model": arguments.model},
    "output": arguments.output,
    "rate_limit": arguments.rate,
    "retries": 3,
    "timeout": 60,
    "on_error": "skip",
}

with mapper.Pool(workers=2) as pool:
    print(pool.preview(Labeller, reviews, rows=10, **options))

    # The timer stands in for you pressing Ctrl-C.
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.setitimer(signal.ITIMER_REAL, arguments.interrupt_after)
    try:
        pool.map(Labeller, reviews, **options)
    except KeyboardInterrupt:
        print("Interrupted.", mapper.load(arguments.output, partial=True))
    signal.alarm(0)

    labelled = pool.map(Labeller, reviews, retry_failed=True, **options)

print(f"Finished: {list(labelled['label']).count('positive')} of {len(labelled)} reviews are positive.")
