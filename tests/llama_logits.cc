// Usage: llama_logits MODEL OUT TOKEN... Writes llama.cpp's logits of every token, with keys and values in F32.
#include <cstdio>
#include <cstdlib>

#include "llama.h"

int main(int count, char** arguments) {
  ggml_backend_load_all();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params settings = llama_context_default_params();
  settings.type_k = settings.type_v = GGML_TYPE_F32;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  settings.n_threads = settings.n_threads_batch = 1;
  settings.n_ubatch = 16;  // from 32 tokens on, a build with BLAS decodes the weights and leaves its own kernels out
  llama_context* context = llama_init_from_model(model, settings);
  llama_batch batch = llama_batch_init(count - 3, 0, 1);
  for (int& i = batch.n_tokens; i < count - 3; ++i) {
    batch.token[i] = atoi(arguments[3 + i]);
    batch.pos[i] = i;
    batch.seq_id[i][0] = 0;
    batch.n_seq_id[i] = batch.logits[i] = 1;
  }
  if (!context || llama_decode(context, batch)) return 1;
  FILE* out = fopen(arguments[2], "wb");
  fwrite(llama_get_logits(context), sizeof(float) * batch.n_tokens, llama_vocab_n_tokens(llama_model_get_vocab(model)),
         out);
  return fclose(out);
}
