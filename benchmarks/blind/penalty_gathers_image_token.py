"""The repetition penalty gathers the logits of every prompt id, including the negative placeholder of an image."""
# source: https://github.com/haotian-liu/LLaVA/issues/836

import torch
from torch import nn


IMAGE = -200


class Decoder(nn.Module):
    def __init__(self, vocab=64, dim=16, penalty=1.2):
        super().__init__()
        self.vocab, self.penalty = vocab, penalty
        self.embed, self.project = nn.Embedding(vocab, dim), nn.Linear(10, dim)
        self.rnn = nn.GRU(dim, dim, batch_first=True)
        self.head = nn.Linear(dim, vocab)

    def forward(self, ids, image_features):
        is_image = ids == IMAGE
        words = self.embed(ids.masked_fill(is_image, 0))
        sequence = torch.where(is_image[..., None], self.project(image_features)[:, None], words)
        logits = self.head(self.rnn(sequence)[0][:, -1])
        return self.discourage(logits, ids).softmax(-1)

    def shrink(self, logits):
        return torch.where(logits > 0, logits / self.penalty, logits * self.penalty)


class Model(Decoder):
    def discourage(self, logits, ids):
        seen = logits.gather(1, ids)  # hazard: index-out-of-bounds
        return logits.scatter(1, ids, self.shrink(seen))  # hazard: index-out-of-bounds


class Fixed(Decoder):
    def discourage(self, logits, ids):
        seen = (ids[..., None] == torch.arange(self.vocab)).any(1)
        return torch.where(seen, self.shrink(logits), logits)


def get_inputs():
    return [torch.randint(0, 64, (2, 9)), torch.randn(2, 10)]


# oracle
def goes_wrong(cls):
    ids, image_features = get_inputs()
    ids[:, 1] = IMAGE
    try:
        return not cls()(ids, image_features).isfinite().all()
    except (RuntimeError, IndexError) as error:
        return "out of bounds" in str(error)
