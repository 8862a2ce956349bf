"""`manyways tune`: is a vote worth its price, on thirty short model-labelled reviews?

It writes reviews.pool.jsonl and report.html in the current folder. A second run draws nothing.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from pick_model import add_model_options, chosen_model

REVIEWS = Path(__file__).with_name("reviews.csv")

if __name__ == "__main__":
    parser = add_model_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("-n", default="8", help="the samples for each review")
    parser.add_argument("--limit", default="30", help="use only this many reviews")
    options = parser.parse_args()
    with chosen_model(parser, options.model, options.base_url) as lm:
        command = [
            *("tune", "review -> mood: Literal['positive', 'negative']", REVIEWS),
            *("--instructions", "Say whether the review is positive or negative."),
            *("--model", lm.model, "--base-url", lm.base_url, "--strategy", "predict"),
            *("--match", "truth", "-n", options.n, "--limit", options.limit),
            *("--concurrency", "4", "-o", "report.html"),
        ]
        sys.exit(subprocess.call([sys.executable, "-m", "manyways", *command]))
