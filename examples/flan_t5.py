"""Can flan-t5-small run in float16? This needs transformers, and downloads the checkpoint.

fxlint precision examples/flan_t5.py:load
"""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google/flan-t5-small"


def load():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer(
        "Translate to German: The house by the river has been empty for years.",
        text_target="Das Haus am Fluss steht seit Jahren leer.",
        return_tensors="pt",
    )
    inputs = {"input_ids": batch["input_ids"], "decoder_input_ids": batch["labels"]}
    return AutoModelForSeq2SeqLM.from_pretrained(NAME), inputs
