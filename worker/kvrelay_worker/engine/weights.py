"""A loaded model: its weights and adapters, and what llama.cpp says of it."""

import contextlib
import ctypes
import dataclasses
import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp

from kvrelay_worker.engine import library, progress, remote
from kvrelay_worker.engine.offload import Offload, chosen_gpus, model_params
from kvrelay_worker.engine.rope import Rope
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.errors import ModelError
from kvrelay_worker.models.adapters import Adapter

log = logging.getLogger(__name__)

_CELL_PADDING = 256  # llama.cpp rounds a context up to this


def _warn_of_no_effect(offload: Offload, load_log: Sequence[str]) -> None:
    moved = [line.split()[1] for line in load_log if "buffer type overridden" in line]
    for pattern, device in offload.overrides:
        with contextlib.suppress(re.error):
            if not any(re.search(pattern, name) for name in moved):
                log.warning("--override-tensor %s=%s matches no tensor", pattern, device)
    if offload.cpu_moe_layers and not any("exps" in name for name in moved):
        log.warning("--cpu-moe and --n-cpu-moe have no effect: those layers have no experts")
    if any("failed to mlock" in line for line in load_log):
        log.warning("--mlock could not lock the weights in RAM: raise the limit, as with `ulimit -l unlimited`")


class Weights:
    """A model in memory, which any number of contexts may share."""

    def __init__(
        self,
        paths: Sequence[Path],
        offload: Offload | None = None,
        *,
        mtp: bool = False,
        rope: Rope | None = None,
        adapters: Sequence[Adapter] = (),
        dry: bool = False,
    ) -> None:
        """`paths` is one GGUF file, or all the parts of a split one, in order. `mtp` loads its MTP head too.

        Every context on these weights gets `rope` and `adapters`. With `dry`, no tensor is read or allocated, here or
        in a context: it can be measured, but must not be run.
        """
        library.start()
        self.offload, self.rope, self.adapters = offload or Offload(), rope or Rope(), tuple(adapters)
        names = (ctypes.c_char_p * len(paths))(*(bytes(path) for path in paths))
        # llama.cpp aborts on a dry run that maps the file.
        params = model_params(dataclasses.replace(self.offload, load_mode="none") if dry else self.offload)
        params.load_mtp, params.no_alloc = mtp, dry
        if not dry:
            params.progress_callback = progress.CALLBACK
        with library.listening() as load_log, library.trial() if dry else contextlib.nullcontext():
            self.handle = llama_cpp.llama_model_load_from_splits(names, len(paths), params)
        if not self.handle:
            hint = " (check --override-tensor too)" if self.offload.overrides else ""
            raise ModelError(f"llama.cpp cannot load {paths[0]}: {library.take_errors()}{hint}")
        try:
            self._describe(paths[0])
            self._adapter_handles = [self._load_adapter(adapter.path) for adapter in adapters]
        except ModelError:
            self.close()
            raise
        if not dry:
            _warn_of_no_effect(self.offload, load_log)
            self.vocabulary  # noqa: B018  # now, before threads share it

    def _describe(self, path: Path) -> None:
        self.architecture = self.metadata("general.architecture") or "unknown"
        has_encoder = llama_cpp.llama_model_has_encoder(self.handle)
        if llama_cpp.llama_model_is_diffusion(self.handle) or (
            has_encoder and llama_cpp.llama_model_has_decoder(self.handle)
        ):
            raise ModelError(
                f"{path} is a {self.architecture} model: diffusion and encoder-decoder models are not served"
            )
        # Such a model can only embed or rerank.
        self.is_encoder: bool = (
            has_encoder
            or self.metadata(f"{self.architecture}.attention.causal") == "false"
            or self.architecture.startswith("gemma-embedding")
        )
        count = library.function("_Z21llama_model_n_devicesPK11llama_model", ctypes.c_int32, ctypes.c_void_p)
        get = library.function(
            "_Z22llama_model_get_devicePK11llama_modeli", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
        )
        # Those that llama.cpp uses, in the order of a tensor split. Even one with no layer computes large batches.
        self.devices = [library.device_at(get(self.handle, i)) for i in range(count(self.handle))]
        if self.offload.split_mode == "tensor":  # llama.cpp shows them as one
            self.devices = chosen_gpus(self.offload)
        self.gpus = [] if self.offload.gpu_layers == 0 else [device.name for device in self.devices]
        # False if any of those is a lender's CPU, which then sets the pace.
        self.on_gpu = bool(self.gpus) and not any(map(remote.is_cpu, self.gpus))
        # As --gpu-layers counts them: with the output.
        self.layers = self._number("block_count") + 1
        self.has_experts = self._number("expert_count") > 1
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.handle))
        trained = llama_cpp.llama_model_n_ctx_train(self.handle)
        self._original_tokens = self._number("rope.scaling.original_context_length") or trained
        self.trained_tokens: int = self.rope.reach(trained, self._original_tokens)
        self.window_tokens: int = llama_cpp.llama_model_n_swa(self.handle)
        self.is_recurrent: bool = llama_cpp.llama_model_is_recurrent(self.handle)
        self.is_hybrid: bool = llama_cpp.llama_model_is_hybrid(self.handle)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.handle)

    def _load_adapter(self, path: Path) -> Any:
        """Loads a LoRA adapter, which is freed with the model."""
        if not (handle := llama_cpp.llama_adapter_lora_init(self.handle, bytes(path))):
            raise ModelError(f"llama.cpp cannot apply the LoRA adapter {path}: {library.take_errors()}")
        if llama_cpp.llama_adapter_get_alora_n_invocation_tokens(handle):
            raise ModelError(f"{path} is an activated LoRA, which starts inside a prompt: only plain ones are served")
        return handle

    def apply_adapters(self, context: Any) -> None:
        if count := len(self.adapters):
            handles = (llama_cpp.llama_adapter_lora_p_ctypes * count)(*self._adapter_handles)
            scales = (ctypes.c_float * count)(*(adapter.scale for adapter in self.adapters))
            llama_cpp.llama_set_adapters_lora(context, handles, count, scales)

    def metadata(self, key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        length = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace") if length >= 0 else None

    def _number(self, key: str) -> int:
        text = self.metadata(f"{self.architecture}.{key}") or ""
        return int(text) if text.isdecimal() else 0

    def key_widths(self) -> list[int]:
        """The width of one head's key, for each kind of attention layer."""
        heads = 0 if self.is_recurrent else llama_cpp.llama_model_n_head(self.handle)
        usual = self._number("attention.key_length") or (heads and llama_cpp.llama_model_n_embd(self.handle) // heads)
        return [width for width in (usual, self._number("attention.key_length_swa")) if width]

    def uses_long_rope(self, cells: int) -> bool:
        """Whether a context of that size gets the long factors of a LongRoPE model, such as Phi-3."""
        padded = cells + -cells % _CELL_PADDING
        return padded > self._original_tokens and self.has_tensor("rope_factors_long.weight")

    def has_tensor(self, name: str) -> bool:
        find = library.function("_ZNK11llama_model10get_tensorEPKc", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
        return bool(find(self.handle, name.encode()))

    def close(self) -> None:
        """Frees the model. Every context on it must be closed first."""
        if self.handle:
            llama_cpp.llama_model_free(self.handle)
            self.handle = None
