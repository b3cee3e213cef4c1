"""Makes copies of BEIR collections that hold another model's vectors. The text is linked, not copied."""

import argparse
import time
from pathlib import Path

import numpy as np

from esfusion.config.models import EmbedderSpec
from esfusion.corpus.records import read_records
from esfusion.errors import EsfusionError
from esfusion.models.embedder import Embedder


def embed_collection(source: Path, out: Path, embedder: Embedder) -> None:
    if out.resolve() == source.resolve():
        raise EsfusionError(f"{out} is the collection itself, whose vectors would be lost; give another OUT")
    for part in ("queries", "corpus"):
        file = min(source.glob(f"{part}.jsonl*"), default=source / f"{part}.jsonl")
        records = [record.values for record in read_records(file, ("title", "text"))]
        texts = [f"{record.get('title') or ''} {record.get('text') or ''}".strip() for record in records]
        out.mkdir(parents=True, exist_ok=True)
        np.save(out / f"{part}.f16.npy", embedder.embed(texts, documents=part == "corpus").astype(np.float16))
    for file in source.iterdir():
        if file.suffix != ".npy" and not (out / file.name).exists():
            (out / file.name).symlink_to(file.resolve())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embed", description=__doc__)
    parser.add_argument("datasets", type=Path, metavar="DATASETS", help="a folder of BEIR folders")
    parser.add_argument("out", type=Path, metavar="OUT", help="gets a BEIR folder for each of them")
    parser.add_argument("--model", required=True, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--query-prefix", default="")
    parser.add_argument("--document-prefix", default="")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these collections, in this order")
    args = parser.parse_args()
    names = args.only or sorted({file.parent.name for file in args.datasets.glob("*/corpus.jsonl*")})
    if not names:
        parser.error(f"{args.datasets} holds no BEIR folder")
    try:
        embedder = Embedder(
            EmbedderSpec(args.model, args.model, query_prefix=args.query_prefix, document_prefix=args.document_prefix)
        )
        for name in names:
            start = time.monotonic()
            embed_collection(args.datasets / name, args.out / name, embedder)
            print(f"{name}: done in {time.monotonic() - start:.0f} s", flush=True)
    except EsfusionError as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
