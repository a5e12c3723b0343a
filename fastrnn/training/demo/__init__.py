"""A small English set to try the trainer on: written for fastrnn, and model-labelled."""

from pathlib import Path

TRAIN = Path(__file__).with_name("train.tsv")
DEV = Path(__file__).with_name("dev.tsv")
# Few steps and a tiny encoder call for smaller batches than the paper's.
SETTINGS = {"encoder": "google/bert_uncased_L-2_H-128_A-2", "epochs": 8, "batch_size": 16}
