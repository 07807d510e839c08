"""Pre-trains a language model on a mixture: python pretrain.py --input web/ 0.7 --input code/ 0.3

Each input is JSON Lines with a "text" field, and its weight is its share of the tokens. Run the
same command again to resume, under torchrun for several ranks, or with FOREBAY_SERVICE set.
"""

import argparse
import os

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import forebay as fb

TINY = {"num_hidden_layers": 1, "hidden_size": 18, "head_dim": 2, "intermediate_size": 32}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--input", nargs=2, action="append", required=True, metavar=("PATH", "WEIGHT")
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="its shape and tokenizer"
    )
    parser.add_argument("--tiny", action="store_true", help="shrink the model, for a trial")
    parser.add_argument("--length", type=int, default=2048, help="the tokens in a row")
    parser.add_argument("--held-out", type=int, default=100, help="each input's first documents")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--output", default="pretrained")
    args = parser.parse_args(arguments)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    source = args.model if os.path.isdir(args.model) else f"hf://{args.model}"

    def rows(documents):
        tokens = documents.select("text").tokenize("text", source, eos=tokenizer.eos_token_id)
        return tokens.pack_sequences("tokens", args.length).causal_lm()

    inputs, weights, held_out = {}, {}, {}
    for path, weight in args.input:
        documents = fb.read_jsonl(path)
        inputs[path] = rows(documents.skip(args.held_out)).shuffle()
        weights[path] = float(weight)
        held_out[path] = rows(documents.take(args.held_out))

    config = transformers.AutoConfig.from_pretrained(args.model, **(TINY if args.tiny else {}))
    trainer = fb.hf.Trainer(
        model_init=lambda: transformers.AutoModelForCausalLM.from_config(config, dtype="float32"),
        args=transformers.TrainingArguments(
            args.output,
            max_steps=args.steps,
            learning_rate=args.learning_rate,
            per_device_train_batch_size=args.batch_size,
            per_device_eval_batch_size=args.batch_size,
            eval_strategy="steps",
            save_total_limit=2,
            use_cpu=not torch.accelerator.is_available(),
        ),
        train_dataset=fb.mix(inputs, weights).repeat(),
        eval_dataset=held_out,
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
