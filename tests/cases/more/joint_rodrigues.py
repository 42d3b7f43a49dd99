"""Joint rotations by Rodrigues' formula: a small-angle branch is blended in, yet the root of a zero angle is still differentiated."""
# source: https://github.com/kornia/kornia/issues/2924

import torch
from torch import nn


def cross_matrix(v):
    x, y, z = v.unbind(-1)
    o = torch.zeros_like(x)
    return torch.stack([o, -z, y, z, o, -x, -y, x, o], -1).unflatten(-1, (3, 3))


class Limbs(nn.Module):
    def __init__(self, joints=5):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(16, 32), nn.GELU())
        self.pose = nn.Linear(32, joints * 3)
        self.register_buffer("bones", torch.randn(joints, 3, 1))

    def forward(self, features):
        vector = self.pose(self.trunk(features)).unflatten(-1, (-1, 3))
        squared = vector.square().sum(-1)[..., None, None]
        angle = self.angle(squared)
        k = cross_matrix(vector)
        axis = k / (angle + 1e-6)
        exact = torch.eye(3) + angle.sin() * axis + (1 - angle.cos()) * (axis @ axis)
        large = (squared > 1e-6).float()
        rotation = large * exact + (1 - large) * (torch.eye(3) + k)  # hazard: masked-nan-gradient
        return (rotation @ self.bones).squeeze(-1).cumsum(1)


class Model(Limbs):
    def angle(self, squared):
        return squared.sqrt()  # hazard: singular-gradient, masked-nan-gradient


class Fixed(Limbs):
    def angle(self, squared):
        return squared.clamp(min=1e-6).sqrt()


def get_inputs():
    return [torch.randn(4, 16)]


# oracle
def goes_wrong(cls):
    net = cls()
    nn.init.zeros_(net.pose.weight)  # start from the rest pose
    nn.init.zeros_(net.pose.bias)
    out = net(*get_inputs())
    out.sum().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
