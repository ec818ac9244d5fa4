"""Tiny BERT and RoBERTa checkpoints as transformers saves them, and what transformers computes from them."""

import json

import torch
import transformers

SIZES = {
    "vocab_size": 300,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 66,
    "num_labels": 1,
}


def make_encoder(folder, architecture="BertModel", pooling=None, **changes):
    """Returns the model in float64. `pooling` is sentence-transformers' name of a mode. There is no tokenizer."""
    kind = getattr(transformers, architecture)
    types = {} if architecture.startswith("Bert") else {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | types | changes)).eval()
    for name, parameter in model.named_parameters():  # transformers would leave biases at 0 and norms at 1
        parameter.data.normal_(name.endswith("LayerNorm.weight"), 0.2)
    model.save_pretrained(folder)
    if pooling:
        modules = {"Transformer": "", "Pooling": "1_Pooling"}
        listed = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in modules.items()]
        (folder / "modules.json").write_text(json.dumps(listed))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    return model.double()


@torch.inference_mode()
def expected_pooled(model, prompt, second_segment=None, pooling=None):
    """A classifier's logits, or the pooled vector."""
    ids = torch.tensor([list(prompt)])
    types = torch.zeros_like(ids)
    if second_segment is not None and model.config.type_vocab_size > 1:
        types[:, second_segment:] = 1
    if type(model).__name__.endswith("ForSequenceClassification"):
        return model(ids, token_type_ids=types).logits[0]
    hidden = model.base_model(ids, token_type_ids=types).last_hidden_state[0]
    return {"mean_tokens": hidden.mean(0), "lasttoken": hidden[-1]}.get(pooling, hidden[0])
