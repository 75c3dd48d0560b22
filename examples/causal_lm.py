"""Fine-tuning a transformers causal language model on streamed, padded text: all of it, or only a LoRA adapter.

anyrank train --model examples/causal_lm.py --data text/ --max-length 16 --samples 32 --epochs 2 --processes 2
anyrank train --model examples/causal_lm.py --data text/ --max-length 16 --samples 32 --epochs 2 --processes 2 --lora
"""

from pathlib import Path

import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import anyrank


def loss(model, batch):
    # Padding has the label -100, and the first token of a line is not predicted.
    tokens = (batch["labels"][:, 1:] != -100).sum()
    total = model(**batch, num_items_in_batch=1).loss  # This makes transformers return the sum over the tokens.
    return anyrank.Mean(total, tokens)


def summarize(model, means):
    return {"perplexity": means["loss"].exp()}


def stream_lines(file, tokenizer, max_length, samples):
    def tokenize(line):
        return tokenizer(line["text"], truncation=True, max_length=max_length)

    lines = load_dataset("text", data_files=str(file), split="train", streaming=True)
    lines = lines.filter(lambda line: line["text"].strip() != "")
    if samples:
        lines = lines.take(samples)
    return lines.map(tokenize, remove_columns="text")


def recipe(
    data: str,
    pretrained: str = "distilbert/distilgpt2",
    lora: bool = False,
    tiny: bool = False,
    max_length: int = 64,
    samples: int | None = None,
):
    """Fine-tune a language model. --data holds train.txt and val.txt, with one sample on each line.

    Args:
        pretrained: The model's name on the Hugging Face Hub, or its folder.
        lora: Freeze the model and train a LoRA adapter. Checkpoints then hold only the adapter.
        tiny: Use a tiny model of the same architecture with random weights, for a quick trial.
        max_length: Cut each line off after so many tokens.
        samples: Read only so many lines of each file.
    """
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    tokenizer.pad_token = tokenizer.eos_token
    if tiny:
        config = AutoConfig.from_pretrained(pretrained, hidden_size=8, num_hidden_layers=2, num_attention_heads=2)
        model = AutoModelForCausalLM.from_config(config)
    else:
        model = AutoModelForCausalLM.from_pretrained(pretrained)
    if lora:
        adapter = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05, fan_in_fan_out=True)
        model = get_peft_model(model, adapter)

    train = stream_lines(Path(data, "train.txt"), tokenizer, max_length, samples)
    val = stream_lines(Path(data, "val.txt"), tokenizer, max_length, samples)
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return anyrank.Recipe(
        model=model,
        train=DataLoader(train.shuffle(seed=0, buffer_size=1000), batch_size=8, collate_fn=collate),
        val=DataLoader(val, batch_size=8, collate_fn=collate),
        loss=loss,
        summarize=summarize,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=2e-3 if lora else 1e-4),
    )
