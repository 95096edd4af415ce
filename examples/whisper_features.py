"""Whisper's input features and labels from a folder of MP3s, whose metadata.csv has `file_name` and `sentence`.

Needs `transformers` and the `audio` extra. Add clips and run it again: only those are decoded.
"""

import argparse

from transformers import WhisperProcessor

import mapper

SAMPLING_RATE = 16_000
MAX_SECONDS = 30

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("clips", help="the folder")
parser.add_argument("output", help="a Parquet file for the trainer")
parser.add_argument("--model", default="openai/whisper-tiny")
arguments = parser.parse_args()
processor = WhisperProcessor.from_pretrained(arguments.model, language="english", task="transcribe")


def prepare(row):
    audio = row["audio"]
    features = processor.feature_extractor(audio["array"], sampling_rate=audio["sampling_rate"])
    return {
        "input_features": features.input_features[0],
        "labels": processor.tokenizer(row["sentence"]).input_ids,
        "seconds": len(audio["array"]) / audio["sampling_rate"],
    }


clips = mapper.load(arguments.clips).cast_column("audio", mapper.Audio(SAMPLING_RATE))
prepared = clips.map(prepare, remove_columns="audio", on_error="skip")
fitting = prepared.filter(lambda row: row["seconds"] <= MAX_SECONDS)  # Whisper would cut the others short.
fitting.to_parquet(arguments.output)

print(f"{fitting.num_rows} of {clips.num_rows} clips; {prepared.history[-1].rows_reused} reused")
if prepared.failures:
    print(prepared.failures)
