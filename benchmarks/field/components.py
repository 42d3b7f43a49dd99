"""Popular losses, metrics and layers of five libraries, called as their documentation shows.

Each public function is a target that returns (module or callable, inputs). Only predictions that
one would train on require gradient.
"""

from functools import partial

import kornia
import monai
import torch
import torchmetrics.functional as metrics
from pytorch_metric_learning import losses as metric_losses
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric import utils as graph_utils


def _prediction(*shape):
    return torch.randn(shape, requires_grad=True)


def _regression():
    return _prediction(16), torch.randn(16)


def _classes():
    return torch.randn(16, 4).softmax(1), torch.arange(16) % 4


def _binary():
    return torch.rand(16), torch.arange(16) % 2


def _image(size=16):
    return (torch.rand(2, 3, size, size, requires_grad=True),)


def _images(size=16):
    return *_image(size), torch.rand(2, 3, size, size)


def _label_map():
    return _prediction(2, 3, 8, 8), torch.randint(3, (2, 8, 8))


def _masks():
    return _prediction(2, 1, 8, 8), torch.randint(2, (2, 1, 8, 8)).float()


def _graph():
    return torch.randn(12, 8), torch.randint(12, (2, 40))


def _batch():
    return torch.arange(12) // 4


def _embeddings():
    return _prediction(12, 8), torch.arange(12) % 4


def torchmetrics_accuracy():
    return partial(metrics.accuracy, task="multiclass", num_classes=4), _classes()


def torchmetrics_f1():
    return partial(metrics.f1_score, task="multiclass", num_classes=4), _classes()


def torchmetrics_precision():
    return partial(metrics.precision, task="binary"), _binary()


def torchmetrics_auroc():
    return partial(metrics.auroc, task="binary"), _binary()


def torchmetrics_average_precision():
    return partial(metrics.average_precision, task="binary"), _binary()


def torchmetrics_jaccard():
    return partial(metrics.jaccard_index, task="multiclass", num_classes=4), _classes()


def torchmetrics_cohen_kappa():
    return partial(metrics.cohen_kappa, task="multiclass", num_classes=4), _classes()


def torchmetrics_matthews():
    return partial(metrics.matthews_corrcoef, task="binary"), _binary()


def torchmetrics_calibration_error():
    return partial(metrics.calibration_error, task="binary"), _binary()


def torchmetrics_mse():
    return metrics.mean_squared_error, _regression()


def torchmetrics_mape():
    return metrics.mean_absolute_percentage_error, _regression()


def torchmetrics_r2():
    return metrics.r2_score, _regression()


def torchmetrics_explained_variance():
    return metrics.explained_variance, _regression()


def torchmetrics_pearson():
    return metrics.pearson_corrcoef, _regression()


def torchmetrics_spearman():
    return metrics.spearman_corrcoef, (torch.randn(16), torch.randn(16))


def torchmetrics_cosine_similarity():
    return metrics.cosine_similarity, (_prediction(4, 8), torch.randn(4, 8))


def torchmetrics_kl_divergence():
    return metrics.kl_divergence, (_classes()[0], _classes()[0].requires_grad_())


def torchmetrics_psnr():
    return partial(metrics.image.peak_signal_noise_ratio, data_range=1.0), _images()


def torchmetrics_ssim():
    return metrics.image.structural_similarity_index_measure, _images()


def torchmetrics_si_snr():
    return metrics.audio.scale_invariant_signal_noise_ratio, (_prediction(2, 64), torch.randn(2, 64))


def torchmetrics_perplexity():
    return metrics.text.perplexity, (_prediction(2, 8, 5), torch.randint(5, (2, 8)))


def torchmetrics_pairwise_euclidean():
    return metrics.pairwise_euclidean_distance, (_prediction(4, 8), torch.randn(5, 8))


def kornia_rgb_to_grayscale():
    return kornia.color.rgb_to_grayscale, _image()


def kornia_rgb_to_hsv():
    return kornia.color.rgb_to_hsv, _image()


def kornia_rgb_to_lab():
    return kornia.color.rgb_to_lab, _image()


def kornia_gaussian_blur():
    return kornia.filters.GaussianBlur2d((3, 3), (1.5, 1.5)), _image()


def kornia_sobel():
    return kornia.filters.sobel, _image()


def kornia_canny():
    return kornia.filters.canny, _image(8)


def kornia_adjust_gamma():
    return partial(kornia.enhance.adjust_gamma, gamma=0.5), _image()


def kornia_normalize_min_max():
    return kornia.enhance.normalize_min_max, _image()


def kornia_ssim_loss():
    return kornia.losses.SSIMLoss(5), _images()


def kornia_psnr_loss():
    return kornia.losses.PSNRLoss(1.0), _images()


def kornia_focal_loss():
    return kornia.losses.FocalLoss(alpha=0.5, reduction="mean"), _label_map()


def kornia_dice_loss():
    return kornia.losses.DiceLoss(), _label_map()


def kornia_total_variation():
    return kornia.losses.total_variation, _image()


def kornia_axis_angle_to_matrix():
    return kornia.geometry.axis_angle_to_rotation_matrix, (_prediction(4, 3),)


def kornia_quaternion_to_matrix():
    return kornia.geometry.quaternion_to_rotation_matrix, (_prediction(4, 4),)


def kornia_matrix_to_quaternion():
    rotations = kornia.geometry.axis_angle_to_rotation_matrix(torch.randn(4, 3))
    return kornia.geometry.rotation_matrix_to_quaternion, (rotations.requires_grad_(),)


def kornia_transform_points():
    return kornia.geometry.transform_points, (torch.eye(4)[None], _prediction(1, 6, 3))


def kornia_rotate():
    return kornia.geometry.rotate, (*_image(), torch.tensor([30.0, -45.0]))


def kornia_soft_argmax():
    return kornia.geometry.spatial_soft_argmax2d, (_prediction(2, 3, 8, 8),)


def pyg_gin_conv():
    return gnn.GINConv(nn.Linear(8, 8)), _graph()


def pyg_gatv2_conv():
    return gnn.GATv2Conv(8, 4, heads=2), _graph()


def pyg_transformer_conv():
    return gnn.TransformerConv(8, 4, heads=2), _graph()


def pyg_cheb_conv():
    return gnn.ChebConv(8, 8, K=2), _graph()


def pyg_rgcn_conv():
    return gnn.RGCNConv(8, 8, num_relations=2), (*_graph(), torch.arange(40) % 2)


def pyg_appnp():
    return gnn.APPNP(K=2, alpha=0.1), (_prediction(12, 8), _graph()[1])


def pyg_global_mean_pool():
    return gnn.global_mean_pool, (_prediction(12, 8), _batch())


def pyg_global_max_pool():
    return gnn.global_max_pool, (_prediction(12, 8), _batch())


def pyg_topk_pooling():
    return gnn.TopKPooling(8), _graph()


def pyg_graph_norm():
    return gnn.GraphNorm(8), (_prediction(12, 8), _batch())


def pyg_layer_norm():
    return gnn.LayerNorm(8), (_prediction(12, 8), _batch())


def pyg_set2set():
    return gnn.Set2Set(8, processing_steps=2), (_prediction(12, 8), _batch())


def pyg_softmax():
    return graph_utils.softmax, (_prediction(12), _batch())


def pyg_to_dense_batch():
    return graph_utils.to_dense_batch, (_prediction(12, 8), _batch())


def pyg_diff_pool():
    return gnn.dense_diff_pool, (
        _prediction(2, 6, 8),
        torch.randint(2, (2, 6, 6)).float(),
        _prediction(2, 6, 3),
    )


def pyg_mincut_pool():
    return gnn.dense_mincut_pool, (
        _prediction(2, 6, 8),
        torch.randint(2, (2, 6, 6)).float(),
        _prediction(2, 6, 3),
    )


def pml_triplet_margin():
    return metric_losses.TripletMarginLoss(), _embeddings()


def pml_contrastive():
    return metric_losses.ContrastiveLoss(), _embeddings()


def pml_ntxent():
    return metric_losses.NTXentLoss(), _embeddings()


def pml_supcon():
    return metric_losses.SupConLoss(), _embeddings()


def pml_multi_similarity():
    return metric_losses.MultiSimilarityLoss(), _embeddings()


def pml_circle():
    return metric_losses.CircleLoss(), _embeddings()


def pml_arcface():
    return metric_losses.ArcFaceLoss(num_classes=4, embedding_size=8), _embeddings()


def pml_cosface():
    return metric_losses.CosFaceLoss(num_classes=4, embedding_size=8), _embeddings()


def pml_proxy_anchor():
    return metric_losses.ProxyAnchorLoss(num_classes=4, embedding_size=8), _embeddings()


def pml_proxy_nca():
    return metric_losses.ProxyNCALoss(num_classes=4, embedding_size=8), _embeddings()


def pml_npairs():
    return metric_losses.NPairsLoss(), _embeddings()


def pml_vicreg():
    return metric_losses.VICRegLoss(), {"embeddings": _prediction(12, 8), "ref_emb": _prediction(12, 8)}


def monai_dice_loss():
    return monai.losses.DiceLoss(sigmoid=True), _masks()


def monai_dice_ce_loss():
    logits, labels = _label_map()
    return monai.losses.DiceCELoss(to_onehot_y=True, softmax=True), (logits, labels[:, None])


def monai_dice_focal_loss():
    return monai.losses.DiceFocalLoss(sigmoid=True), _masks()


def monai_generalized_dice_loss():
    return monai.losses.GeneralizedDiceLoss(sigmoid=True), _masks()


def monai_focal_loss():
    return monai.losses.FocalLoss(), _masks()


def monai_tversky_loss():
    return monai.losses.TverskyLoss(sigmoid=True), _masks()


def monai_ssim_loss():
    return monai.losses.SSIMLoss(spatial_dims=2), _images()


def monai_local_ncc_loss():
    return monai.losses.LocalNormalizedCrossCorrelationLoss(spatial_dims=2), _images(8)


def monai_mutual_information_loss():
    return monai.losses.GlobalMutualInformationLoss(), _images(8)


def monai_bending_energy_loss():
    return monai.losses.BendingEnergyLoss(), (_prediction(2, 2, 8, 8),)


def monai_contrastive_loss():
    return monai.losses.ContrastiveLoss(), (_prediction(4, 8), _prediction(4, 8))


def monai_dice_metric():
    return monai.metrics.compute_dice, (_masks()[1], _masks()[1])


def monai_iou_metric():
    return monai.metrics.compute_iou, (_masks()[1], _masks()[1])


def monai_warp():
    return monai.networks.blocks.Warp(), (torch.rand(2, 1, 8, 8), _prediction(2, 2, 8, 8))
