"""Fine-tunes distilgpt2 on a text file, with each rank taking part of every batch.

    pip install transformers
    hvdrun -np 2 python examples/pytorch_finetune_gpt2.py book.txt --output tuned

The last tenth of the text is held out, and its perplexity is printed before and after. With
--sharded each rank keeps only its share of AdamW's state. Under hvdrun's --min-np the job outlives
a rank, and under --state-dir it resumes. A step has the same samples at any number of ranks.
"""

import argparse
import math
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import horovod.torch as hvd


def positive(text: str) -> int:
    if int(text) <= 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text (default: UTF-8)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch-size", type=positive, default=4, help="on each of the first ranks")
    parser.add_argument("--block", type=positive, default=128, help="tokens in a sample")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--sharded", action="store_true", help="shard the optimizer")
    parser.add_argument("--no-dropout", action="store_true", help="so that runs can be compared")
    parser.add_argument("--log-every", type=positive, default=10, metavar="STEPS")
    parser.add_argument("--commit-every", type=positive, default=10, metavar="STEPS")
    options = parser.parse_args()
    try:
        options.content = options.text.read_text(options.encoding)
    except (OSError, LookupError) as error:
        parser.error(str(error))
    except UnicodeError as error:
        parser.error(f"can't decode {options.text}; give its --encoding ({error})")
    return options


def loss_of(model: torch.nn.Module, blocks: torch.Tensor) -> torch.Tensor:
    blocks = blocks.to(model.device)
    logits = model(blocks[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), blocks[:, 1:].flatten())


@torch.no_grad()
def perplexity(model: torch.nn.Module, blocks: torch.Tensor, batch_size: int) -> float:
    model.eval()
    batches = blocks[hvd.rank() :: hvd.size()].split(batch_size)
    total = sum(loss_of(model, batch).item() * len(batch) for batch in batches if len(batch))
    total = hvd.allreduce(torch.tensor(float(total)), name="held_out_loss", op=hvd.Sum)
    return math.exp(total / len(blocks))


def report(message: str) -> None:
    if hvd.rank() == 0:
        print(message, flush=True)


def main() -> None:
    options = parse_options()
    hvd.init()
    print(f"rank {hvd.rank()} has pid {os.getpid()}", flush=True)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.manual_seed(hvd.rank())  # For dropout.

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.content, verbose=False).input_ids)
    length = options.block + 1
    if len(tokens) < 2 * length:
        raise SystemExit(
            f"{options.text} has {len(tokens)} tokens, but needs {2 * length}: lower --block"
        )
    model = AutoModelForCausalLM.from_pretrained(options.model).to(device)
    if options.block > model.config.max_position_embeddings:
        raise SystemExit(f"--block can be at most {model.config.max_position_embeddings}")
    cut = len(tokens) - max(len(tokens) // 10, length)
    training, held_out = (
        tokens[:cut].unfold(0, length, 1),
        tokens[cut:].unfold(0, length, options.block),
    )

    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)
    optimizer = hvd.DistributedOptimizer(
        optimizer, named_parameters=model.named_parameters(), sharded=options.sharded
    )
    scheduler = get_linear_schedule_with_warmup(optimizer, options.steps // 10, options.steps)
    samples = options.batch_size * hvd.size()

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        if state.step == 0:
            report(f"perplexity before: {perplexity(model, held_out, options.batch_size):.1f}")
        report(f"training on {hvd.size()} ranks from step {state.step + 1}")
        model.train(not options.no_dropout)
        while state.step < options.steps:
            state.step += 1
            generator = torch.Generator().manual_seed(state.step)
            batch = torch.randint(len(training), [state.samples], generator=generator)
            optimizer.zero_grad()
            loss = torch.zeros([], device=device)
            if len(own := batch[hvd.rank() :: hvd.size()]):
                # A rank with more of the samples weighs more in the average.
                loss = loss_of(model, training[own]) * len(own) * hvd.size() / len(batch)
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # Clips the average.
            optimizer.step()
            scheduler.step()
            if state.step % options.log_every == 0:
                report(f"step {state.step}: loss {hvd.allreduce(loss.detach(), name='loss'):.5f}")
            if state.step % options.commit_every == 0:
                state.commit()
        report(f"perplexity after: {perplexity(model, held_out, options.batch_size):.1f}")

    train(hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, samples=samples, step=0))

    if options.output and hvd.rank() == 0:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
