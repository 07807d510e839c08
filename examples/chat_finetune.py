"""Fine-tunes a chat model on what the assistant says: python chat_finetune.py CHATS.jsonl

Each line has "messages", a list of {"role": ..., "content": ...}. Run the same command again to
resume, under torchrun for several ranks, or with FOREBAY_SERVICE set.
"""

import argparse
import os

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import forebay as fb

TINY = {"num_hidden_layers": 1, "hidden_size": 18, "head_dim": 2, "intermediate_size": 32}


def load_model(name, tiny):
    if not tiny:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config = transformers.AutoConfig.from_pretrained(name, **TINY)
    return transformers.AutoModelForCausalLM.from_config(config, dtype="float32")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chats")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tiny", action="store_true", help="a small random model, for a trial")
    parser.add_argument("--length", type=int, default=2048, help="the tokens in a row")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--output", default="finetuned")
    args = parser.parse_args(arguments)

    source = args.model if os.path.isdir(args.model) else f"hf://{args.model}"

    def rows(chats):
        tokens = chats.select("messages").tokenize_chat("messages", source, max_length=args.length)
        # Unlike the default mode, "best_fit" keeps each chat in one piece.
        return tokens.pack_sequences("tokens", args.length, mode="best_fit").causal_lm()

    train, held_out = fb.read_jsonl(args.chats).random_split([0.9, 0.1])
    trainer = fb.hf.Trainer(
        model_init=lambda: load_model(args.model, args.tiny),
        args=transformers.TrainingArguments(
            args.output,
            num_train_epochs=args.epochs,
            learning_rate=args.learning_rate,
            per_device_train_batch_size=args.batch_size,
            per_device_eval_batch_size=args.batch_size,
            eval_strategy="epoch",
            save_total_limit=2,
            use_cpu=not torch.accelerator.is_available(),
        ),
        train_dataset=rows(train).shuffle(),
        eval_dataset=rows(held_out),
        processing_class=transformers.AutoTokenizer.from_pretrained(args.model),
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
