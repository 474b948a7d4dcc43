"""Records llama.cpp's logits for the samples: `python -m tests.models.record_logits`, with llama-cpp-python."""

import ctypes
import tempfile
from contextlib import ExitStack
from pathlib import Path

import llama_cpp
import numpy as np

from tests.models import converted, samples

# Flash attention on the CPU accumulates in float16.
EXACT = {
    "type_k": llama_cpp.GGML_TYPE_F32,
    "type_v": llama_cpp.GGML_TYPE_F32,
    "flash_attn_type": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    "op_offload": False,
    "n_threads": 1,
    "n_threads_batch": 1,
}


class Context:
    """One sequence on the CPU. `settings` are fields of llama.cpp's context parameters."""

    def __init__(self, cleanup, path, settings):
        model_params = llama_cpp.llama_model_default_params()
        model_params.n_gpu_layers = 0
        model_params.load_mtp = settings.get("ctx_type") == llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        model = llama_cpp.llama_model_load_from_file(bytes(path), model_params)
        if not model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        cleanup.callback(llama_cpp.llama_model_free, model)

        context_params = llama_cpp.llama_context_default_params()
        for name, value in settings.items():
            setattr(context_params, name, value)
        self._context = llama_cpp.llama_init_from_model(model, context_params)
        if not self._context:
            raise RuntimeError(f"llama.cpp cannot make a context for {path}")
        cleanup.callback(llama_cpp.llama_free, self._context)
        self._batch = llama_cpp.llama_batch_ext_init(self._context)
        cleanup.callback(llama_cpp.llama_batch_ext_free, self._batch)

        self._path, self._length, self._hidden_size = path, 0, llama_cpp.llama_model_n_embd_out(model)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def logits(self, tokens, previous=None):
        """Appends the tokens, and gives the logits after each. An MTP block takes a hidden state with each."""
        llama_cpp.llama_batch_ext_clear(self._batch)
        for row, token in enumerate(tokens):
            llama_cpp.llama_batch_ext_add_token(self._batch, 0, token)
            llama_cpp.llama_batch_ext_set_pos(self._batch, row, ctypes.byref(llama_cpp.llama_pos(self._length + row)))
            llama_cpp.llama_batch_ext_set_output_logits(self._batch, row, True)
            if previous is not None:
                state = llama_cpp.llama_embd(np.ctypeslib.as_ctypes(previous[row]), 1, self._hidden_size)
                llama_cpp.llama_batch_ext_set_embd_state(self._batch, row, state)
        if llama_cpp.llama_process(self._context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch):
            raise RuntimeError(f"llama.cpp cannot run {self._path}")
        self._length += len(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(tokens), self._vocabulary)).copy()

    def logits_and_hidden(self, tokens, previous=None):
        """Also gives the hidden states that llama.cpp passes to an MTP block."""
        llama_cpp.llama_set_embeddings_nextn(self._context, True, False)
        logits = self.logits(tokens, previous)
        hidden = llama_cpp.llama_get_embeddings_nextn(self._context)
        return logits, np.ctypeslib.as_array(hidden, (len(tokens), self._hidden_size)).copy()


def logits(path, tokens, settings=EXACT):
    """The logits after each token."""
    with ExitStack() as cleanup:
        return Context(cleanup, path, settings).logits(tokens)


def mtp_record(model_path, block_path):
    """The arrays that `samples.recorded_mtp` describes."""
    tokens, settings = samples.TOKENS, EXACT | {"ctx_type": llama_cpp.LLAMA_CONTEXT_TYPE_MTP}
    with ExitStack() as cleanup:
        _, hidden = Context(cleanup, model_path, EXACT).logits_and_hidden(tokens)
        previous = np.concatenate([np.zeros_like(hidden[:1]), hidden[:-1]])
        first = Context(cleanup, block_path, settings).logits(tokens, previous)

        block, start, chain = Context(cleanup, block_path, settings), samples.CHAIN.start, []
        block.logits_and_hidden(tokens[:start], previous)
        state = previous[start:]
        for position in samples.CHAIN:
            row, state = block.logits_and_hidden([tokens[position]], state)
            chain.append(row)
    return {"hidden": hidden, "first": first, "chain": np.concatenate(chain)}


def main():
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        model, block, mtp = Path(folder, "model.gguf"), Path(folder, "block.gguf"), {}
        record = {name: logits(samples.write(name, model), samples.TOKENS) for name in samples.SAMPLES}
        for name in samples.MTP_SAMPLES:
            own = mtp_record(samples.write(name, model), model)
            np.testing.assert_equal(mtp_record(model, samples.write_mtp(name, block)), own)
            mtp |= {f"{name}.{what}": values for what, values in own.items()}
        families = {}
        for name in converted.MTP_NAMES:
            own = mtp_record(converted.with_mtp(name, model), model)
            families |= {f"{name}.first": own["first"][: samples.CHAIN.start], f"{name}.chain": own["chain"]}
    version = f"llama.cpp {llama_cpp.llama_version().decode()} in llama-cpp-python {llama_cpp.__version__}"
    np.savez_compressed(samples.RECORD, version=version, **record)
    np.savez_compressed(samples.MTP_RECORD, version=version, **mtp)
    np.savez_compressed(converted.MTP_RECORD, version=version, **families)


if __name__ == "__main__":
    main()
