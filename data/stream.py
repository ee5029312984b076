"""One long run of token ids, stored in flat files and read by range."""

import bisect
import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from pretrain import bucket
from pretrain.data.packing import PADDING
from pretrain.data.ranges import Blocks
from pretrain.errors import UserError
from pretrain.files import Location, is_remote, size_of, sync

SHARD_TOKENS = 2**28
UPLOAD_BYTES = 2**25
NARROW, WIDE = "<u2", "<u4"


@dataclass(frozen=True)
class Shard:
    path: Location
    tokens: int
    blocks: Blocks | None = field(default=None, compare=False)
    """How to read it, if it is in a bucket."""

    def stored_bytes(self) -> int | None:
        if self.blocks:
            return self.blocks.sizes.get(str(self.path))
        return size_of(self.path) if self.path.is_file() else None

    def read_into(self, requests: Sequence[tuple[int, memoryview]]) -> None:
        """Fills each buffer from its byte offset. The file is opened once for all of them."""
        try:
            if self.blocks:
                for offset, buffer in requests:
                    content = self.blocks.read(str(self.path), offset, offset + len(buffer))
                    self._check_size(len(content), buffer)
                    buffer[:] = content
                return
            with open(self.path, "rb", buffering=0) as file:  # noqa: PTH123
                for offset, buffer in requests:
                    self._check_size(os.preadv(file.fileno(), [buffer], offset), buffer)
        except OSError as error:
            raise _damaged(self, f"cannot be read ({error.strerror or 'it is gone'})") from error

    def _check_size(self, size: int, buffer: memoryview) -> None:
        if size != len(buffer):
            raise _damaged(self, "was cut short")


def blocks_of(folder: Location) -> Blocks | None:
    return Blocks(folder) if is_remote(folder) else None


@dataclass(frozen=True)
class TokenStream:
    """Documents end to end, each followed by the tokenizer's `end_id`."""

    shards: Sequence[Shard]
    dtype: np.dtype
    documents: int
    text_bytes: int
    """The size of the documents in UTF-8."""
    digest: str
    """Identifies the tokens, wherever and in however many shards they are stored."""
    lease: object = None
    """Whatever must stay alive for the shards to stay in place."""
    unknown_tokens: int = 0
    """How many tokens stand for text that the tokenizer cannot spell."""

    @classmethod
    def open(
        cls,
        folder: Location,
        entry: dict[str, Any],
        lease: object = None,
        blocks: Blocks | None = None,
    ) -> "TokenStream":
        """The stream that `StreamWriter.finish` described, once its shards are seen to be whole."""
        counts = [entry["documents"], entry["text_bytes"], *(size for _, size in entry["shards"])]
        is_counted = all(type(count) is int and 0 <= count < 2**63 for count in counts)
        if entry["dtype"] not in (NARROW, WIDE) or not is_counted:
            raise UserError(f"The list of the shards in {folder} is damaged. Prepare it again.")
        dtype = np.dtype(entry["dtype"])
        shards = [Shard(folder / name, tokens, blocks) for name, tokens in entry["shards"]]
        for shard in shards:
            if (size := shard.stored_bytes()) is None:
                raise _damaged(shard, "is missing")
            if size != shard.tokens * dtype.itemsize:
                raise _damaged(shard, f"has {size} bytes, not {shard.tokens * dtype.itemsize}")
        documents, text_bytes, digest = entry["documents"], entry["text_bytes"], entry["digest"]
        unknown_tokens = entry.get("unknown_tokens", 0)
        return cls(shards, dtype, documents, text_bytes, digest, lease, unknown_tokens)

    @classmethod
    def join(cls, streams: Sequence["TokenStream"]) -> "TokenStream":
        """Streams of one tokenizer, one after another."""
        if len(streams) == 1:
            return streams[0]
        return cls(
            shards=[shard for stream in streams for shard in stream.shards],
            dtype=streams[0].dtype,
            documents=sum(stream.documents for stream in streams),
            text_bytes=sum(stream.text_bytes for stream in streams),
            digest=xxhash.xxh3_128_hexdigest("".join(part.digest for part in streams).encode()),
            lease=streams,
            unknown_tokens=sum(stream.unknown_tokens for stream in streams),
        )

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(shard.tokens for shard in self.shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def is_remote(self) -> bool:
        return any(shard.blocks for shard in self.shards)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Tokens `start` to `stop`, as int32. No file stays open, however many shards there are."""
        start, stop = int(start), int(stop)
        if not 0 <= start <= stop <= len(self):
            raise IndexError(f"Tokens {start} to {stop} are not within the {len(self)} there are.")
        return self.read_rows([start], stop - start)[0]

    def read_rows(self, starts: Sequence[int], length: int) -> np.ndarray:
        """int32 `[rows, length]`: the tokens from each start, and `PADDING` outside the stream."""
        width, edges = self.dtype.itemsize, self._starts
        content = memoryview(bytearray(len(starts) * length * width))
        requests = defaultdict(list)
        for row, start in enumerate(starts):
            position, stop = max(start, 0), min(start + length, edges[-1])
            shift = row * length - start
            while position < stop:
                index = bisect.bisect_right(edges, position) - 1
                end = min(stop, edges[index + 1])
                buffer = content[(position + shift) * width : (end + shift) * width]
                requests[index].append(((position - edges[index]) * width, buffer))
                position = end
        for index, shard_requests in requests.items():
            self.shards[index].read_into(shard_requests)
        rows = np.frombuffer(content, self.dtype).astype(np.int32).reshape(len(starts), length)
        for row, start in enumerate(starts):
            if start < 0 or start + length > edges[-1]:
                rows[row, : max(-start, 0)] = rows[row, max(edges[-1] - start, 0) :] = PADDING
        return rows


class StreamWriter:
    """Appends tokens to the shards `folder/name-00000.bin` and so on."""

    def __init__(
        self, folder: Location, name: str, vocab_size: int, unk_id: int | None = None
    ) -> None:
        self.folder, self.name, self.unk_id = folder, name, unk_id
        self.dtype = np.dtype(NARROW if vocab_size <= 2**16 else WIDE)
        self.tokens = self.documents = self.text_bytes = self.unknown_tokens = 0
        self._hash = xxhash.xxh3_128()
        self._upload: Any = None

    def write(self, tokens: np.ndarray, documents: int, text_bytes: int) -> None:
        self.documents += documents
        self.text_bytes += text_bytes
        if self.unk_id is not None:
            self.unknown_tokens += int(np.count_nonzero(tokens == self.unk_id))
        tokens = tokens.astype(self.dtype)
        self._hash.update(tokens.data)
        while len(tokens):
            index, filled = divmod(self.tokens, SHARD_TOKENS)
            part, tokens = np.split(tokens, [SHARD_TOKENS - filled])
            self._append(self._path(index), part.tobytes())
            self.tokens += len(part)
            if not self.tokens % SHARD_TOKENS:
                self.close()

    def _append(self, path: Location, content: bytes) -> None:
        if not is_remote(path):
            with path.open("ab") as file:
                file.write(content)
            return
        with bucket.explained("write", path):
            if self._upload is None:
                self._upload = bucket.client().open(str(path), "wb", block_size=UPLOAD_BYTES)
            self._upload.write(content)

    def close(self) -> None:
        """Ends the current shard. In a bucket, only then does it appear and free its buffer."""
        if upload := self._upload:
            self._upload = None
            with bucket.explained("write", self.folder):
                upload.close()

    def finish(self) -> dict[str, Any]:
        """Waits until the shards are on the disk, and returns their entry for a manifest."""
        self.close()
        shards = []
        for index, start in enumerate(range(0, self.tokens, SHARD_TOKENS)):
            sync(self._path(index))
            shards.append([self._path(index).name, min(SHARD_TOKENS, self.tokens - start)])
        return {
            "dtype": self.dtype.str,
            "shards": shards,
            "documents": self.documents,
            "text_bytes": self.text_bytes,
            "unknown_tokens": self.unknown_tokens,
            "digest": self._hash.hexdigest(),
        }

    def _path(self, index: int) -> Location:
        return self.folder / f"{self.name}-{index:05}.bin"


def _damaged(shard: Shard, fault: str) -> UserError:
    return UserError(f"The shard {shard.path} {fault}. Prepare or copy the corpus again.")
