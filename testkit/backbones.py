"""Tiny backbones with random weights in the published formats, and their reference logits."""

from io import BytesIO

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VOCABULARY = "a photo picture of red green blue wet cardboard glass paper cat dog sky grass rose"
CONTEXT_LENGTH = 16
ENCODER_CONFIG = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION_CONFIG = {"image_size": 32, "patch_size": 8}


def save_small_dinov2(directory):
    """Save a DINOv2 backbone without a classification head."""
    torch.manual_seed(0)
    config = transformers.Dinov2Config(mlp_ratio=1, **ENCODER_CONFIG, **VISION_CONFIG)
    transformers.Dinov2Model(config).save_pretrained(directory)
    processor = transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor.save_pretrained(directory)
    return directory


def save_small_vision_language_model(directory, family="Siglip"):
    """Save a model, its tokenizer and its image processor. `family` is "Siglip" or "CLIP"."""
    special_tokens = {
        "pad_token": "<pad>",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    tokens = [*special_tokens.values(), *VOCABULARY.split()]
    token_ids = {token: index for index, token in enumerate(tokens)}
    word_tokenizer = Tokenizer(models.WordLevel(token_ids, "<unk>"))
    word_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    word_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 3)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer, **special_tokens
    )
    tokenizer.save_pretrained(directory)

    encoder_config = ENCODER_CONFIG | {"intermediate_size": 64}
    text_config = {"vocab_size": len(token_ids), "max_position_embeddings": CONTEXT_LENGTH}
    text_config |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = getattr(transformers, f"{family}Config")(
        text_config=encoder_config | text_config, vision_config=encoder_config | VISION_CONFIG
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}Model")(config)
    with torch.no_grad():
        model.logit_scale.fill_(3)
        if family == "Siglip":
            model.logit_bias.fill_(-2)
            model.text_model.embeddings.token_embedding.weight.normal_(0, 3)
    model.save_pretrained(directory)

    processor_args = {"size": {"height": 32, "width": 32}}
    if family == "CLIP":
        processor_args = {"size": {"shortest_edge": 32}, "crop_size": 32}
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**processor_args)
    processor.save_pretrained(directory)
    return directory


def build_zero_shot_scorer(model_name, prompts):
    """Return a function from encoded image bytes to transformers' logits for `prompts`."""
    model = transformers.AutoModel.from_pretrained(model_name).requires_grad_(False)
    processor = transformers.AutoImageProcessor.from_pretrained(model_name, backend="pil")
    context_length = model.config.text_config.max_position_embeddings
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    input_ids = tokenizer(
        prompts, padding="max_length", max_length=context_length, return_tensors="pt"
    )["input_ids"]

    def compute_logits(data):
        image_inputs = processor(Image.open(BytesIO(data)).convert("RGB"), return_tensors="pt")
        return model(input_ids=input_ids, **image_inputs).logits_per_image[0]

    return compute_logits
