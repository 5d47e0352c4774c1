"""llama.cpp's own samplers, called in its library."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p

import numpy as np

TOKEN = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])


class Tokens(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class Chain:
    def __init__(self, library):
        self._library = ctypes.CDLL(str(library))

    def logits(self, logits, s, history):
        """Returns what the chain leaves of the logits. It has no vocabulary, so DRY has no breakers."""
        tokens = np.array([(token, logit, 0) for token, logit in enumerate(logits)], TOKEN)
        array = Tokens(tokens.ctypes.data, len(tokens), -1, False)
        for name in s.samplers:
            sampler = self._start(name, s, len(history))
            for token in history:
                self._library.llama_sampler_accept(sampler, c_int32(token))
            self._library.llama_sampler_apply(sampler, ctypes.byref(array))
            self._library.llama_sampler_free(sampler)
        left = tokens[(array.data - tokens.ctypes.data) // TOKEN.itemsize :][: array.size]
        result = logits - np.inf
        result[left["id"]] = left["logit"]
        return result

    def _start(self, name, s, length):
        least = c_size_t(s.min_keep)
        last_n = length if s.repeat_last_n < 0 else s.repeat_last_n
        dry = s.dry_multiplier, s.dry_base, s.dry_allowed_length, s.dry_penalty_last_n
        function, *arguments = {
            "penalties": ("penalties", last_n, s.repeat_penalty, s.frequency_penalty, s.presence_penalty),
            "dry": ("dry", c_void_p(), length, *dry, c_char_p(), c_size_t()),
            "top_n_sigma": ("top_n_sigma", s.top_n_sigma),
            "top_k": ("top_k", s.top_k),
            "typ_p": ("typical", s.typical_p, least),
            "top_p": ("top_p", s.top_p, least),
            "min_p": ("min_p", s.min_p, least),
            "xtc": ("xtc", s.xtc_probability, s.xtc_threshold, least, 0),
            "temperature": ("temp_ext", s.temperature, s.dynatemp_range, s.dynatemp_exponent),
        }[name]
        start = getattr(self._library, f"llama_sampler_init_{function}")
        start.restype = c_void_p
        return c_void_p(start(*(c_float(value) if isinstance(value, float) else value for value in arguments)))
