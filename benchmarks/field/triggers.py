"""Valid, finite inputs that make the unmodified targets fail in the way that a warning says.

A trigger takes a freshly built target and its example inputs, and returns the inputs to call it
with. It may also change the weights. A warning without a trigger that works counts as false.
"""

import torch

TRIGGERS = {}


def trigger(target, rule, file=None, function=None):
    """Register a trigger. A warning inside torch itself has no file and no function."""

    def register(make_inputs):
        TRIGGERS[target, rule, file, function] = make_inputs
        return make_inputs

    return register


@trigger("torchmetrics_pearson", "div-by-zero", "pearson.py", "_pearson_corrcoef_compute")
def constant_predictions_and_targets(model, inputs):
    """The library notices the NaN, warns, and returns NaN on purpose."""
    predictions, target = inputs
    return torch.ones_like(predictions, requires_grad=True), torch.ones_like(target)


@trigger(
    "torchmetrics_cosine_similarity", "div-by-zero", "cosine_similarity.py", "_cosine_similarity_compute"
)
def one_zero_vector(model, inputs):
    inputs[0].data[0] = 0
    return inputs


@trigger("torchmetrics_psnr", "domain", "psnr.py", "_psnr_compute")
@trigger("kornia_psnr_loss", "div-by-zero", "psnr.py", "psnr")
def perfect_reconstruction(model, inputs):
    image, _ = inputs
    return image, image.detach().clone()


@trigger("torchmetrics_ssim", "div-by-zero", "ssim.py", "_ssim_update")
def blank_images(model, inputs):
    for image in inputs:
        image.data.zero_()
    return inputs


@trigger("torchmetrics_kl_divergence", "div-by-zero", "kl_divergence.py", "_kld_update")
def one_class_has_probability_zero(model, inputs):
    _, q = inputs
    q.data[0] = torch.tensor([0.0, 0.5, 0.25, 0.25])
    return inputs


@trigger("torchmetrics_perplexity", "domain", "perplexity.py", "_perplexity_update")
def target_probability_underflows(model, inputs):
    logits, target = inputs
    logits.data[0, 0, target[0, 0]] = -110.0
    return inputs


@trigger(
    "torchmetrics_pairwise_euclidean", "cancellation", "euclidean.py", "_pairwise_euclidean_distance_update"
)
def shared_points(model, inputs):
    """Whether a distance of 0 rounds to below 0 depends on the points, so try several."""
    x, y = inputs
    for _ in range(1000):
        y[: len(x)] = x.data.normal_()
        if model(x, y).isnan().any():
            break
    return x, y


@trigger("pyg_mincut_pool", "div-by-zero", "mincut_pool.py", "dense_mincut_pool")
@trigger("pyg_mincut_pool", "singular-gradient", "mincut_pool.py", "dense_mincut_pool")
def one_graph_without_edges(model, inputs):
    _, adjacency, _ = inputs
    adjacency[0] = 0
    return inputs


@trigger(
    "pml_arcface", "singular-gradient", "large_margin_softmax_loss.py", "LargeMarginSoftmaxLoss.get_angles"
)
def embeddings_along_their_class_weights(model, inputs):
    embeddings, labels = inputs
    embeddings.data.copy_(model.W.detach().T[labels])
    embeddings.data[len(labels) // 2 :] *= -1
    return inputs


@trigger("pml_vicreg", "empty-reduction", "vicreg_loss.py", "VICRegLoss.variance_loss")
def batch_of_one(model, inputs):
    return {name: tensor[:1] for name, tensor in inputs.items()}


@trigger(
    "text_distilbert", "empty-reduction", "modeling_distilbert.py", "DistilBertForQuestionAnswering.forward"
)
def every_answer_is_truncated_away(model, inputs):
    """The model documents that positions outside the sequence are ignored."""
    beyond = torch.tensor([20, 30])
    return inputs | {"start_positions": beyond, "end_positions": beyond + 2}


@trigger(
    "vision_segformer", "empty-reduction", "modeling_segformer.py", "SegformerForSemanticSegmentation.forward"
)
def unlabelled_crops(model, inputs):
    inputs["labels"].fill_(model.config.semantic_loss_ignore_index)
    return inputs


@trigger(
    "monai_variational_autoencoder", "exp-overflow", "varautoencoder.py", "VarAutoEncoder.reparameterize"
)
def large_log_variance(model, inputs):
    """Weights of size 3 suffice, where they agree in sign with the 128 features."""
    features = model.encode(*inputs).detach().flatten(1)
    model.logvar.weight.data[0] = 3 * features[0].sign()
    return inputs


@trigger("torch_multihead_attention", "masked-softmax")
def one_sequence_is_all_padding(model, inputs):
    *_, padding = inputs
    padding[1] = True
    return inputs
