"""Records llama.cpp's logits for the samples: `python -m tests.models.record_logits`, with llama-cpp-python."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import llama_cpp
import numpy as np

from tests.models import samples

# Flash attention on the CPU accumulates in float16.
EXACT = {
    "type_k": llama_cpp.GGML_TYPE_F32,
    "type_v": llama_cpp.GGML_TYPE_F32,
    "flash_attn_type": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    "op_offload": False,
    "n_threads": 1,
    "n_threads_batch": 1,
}


def logits(path, tokens, settings=EXACT):
    """The logits after each token, computed on the CPU. `settings` are fields of llama.cpp's context parameters."""
    with ExitStack() as cleanup:
        model_params = llama_cpp.llama_model_default_params()
        model_params.n_gpu_layers = 0
        model = llama_cpp.llama_model_load_from_file(bytes(path), model_params)
        if not model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        cleanup.callback(llama_cpp.llama_model_free, model)

        context_params = llama_cpp.llama_context_default_params()
        for name, value in settings.items():
            setattr(context_params, name, value)
        context = llama_cpp.llama_init_from_model(model, context_params)
        if not context:
            raise RuntimeError(f"llama.cpp cannot make a context for {path}")
        cleanup.callback(llama_cpp.llama_free, context)

        batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
        cleanup.callback(llama_cpp.llama_batch_free, batch)
        batch.n_tokens = len(tokens)
        for position, token in enumerate(tokens):
            batch.token[position] = token
            batch.pos[position] = position
            batch.n_seq_id[position] = 1
            batch.seq_id[position][0] = 0
            batch.logits[position] = True
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama.cpp cannot run {path}")

        vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), vocabulary)).copy()


def main():
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        record = {
            name: logits(samples.write(name, Path(folder, f"{name}.gguf")), samples.TOKENS) for name in samples.SAMPLES
        }
    version = f"llama.cpp {llama_cpp.llama_version().decode()} in llama-cpp-python {llama_cpp.__version__}"
    np.savez_compressed(samples.RECORD, version=version, **record)


if __name__ == "__main__":
    main()
