"""The pieces from which random programs are put together."""

# In a template, A and B stand for earlier values and M for a mask; each keeps its meaning throughout.
# V is the new value, E an expression and Q a condition. Every letter of `WORDS` is chosen anew, and so is
# `~A~`: a view of A or, as often, A itself.
ARITHMETIC = [
    "A + B", "A - B", "A * B", "A / B", "A + K", "A - K", "K - A", "A * K", "A / K", "K / A", "A // K",
    "A % K", "-A", "A.abs()", "A.relu()", "A.sign()", "A.sqrt()", "A.rsqrt()", "A.exp()", "A.log()",
    "A.log1p()", "A.tanh()", "A.sigmoid()", "A.floor()", "A.ceil()", "A.round()", "A.reciprocal()", "A ** 2",
    "A ** K", "A.clamp(min=K)", "A.clamp(max=K)", "A.clamp(K, K)", "torch.maximum(A, B)",
    "torch.minimum(A, B)", "A.nan_to_num()", "A * 0", "A.sum(D, True)", "A.mean(D, True)", "A.amax(D, True)",
    "A.amin(D)", "A.sum()", "A.max()", "A.cumsum(D)", "A.prod(D)", "A.var(D)", "A.softmax(D)",
    "A.log_softmax(D)", "A.logsumexp(D, True)", "A @ B", "A.sort(D)[0]", "A.to(T)", "A.to(T).to(A.dtype)",
    "~A~", "A.argmax(D)", "torch.cat([A, B])", "torch.atan2(A, B)", "A.copysign(B)", "A.sub(B, alpha=K)",
    "A.add(B, alpha=K)", "torch.full_like(A, K)", "A.tril()", "A + torch.arange(3)",
    "A * torch.eye(3, dtype=A.dtype)", "A.view(T)",
]  # fmt: skip
RELATED = [
    "~A~ * ~A~", "~A~ - ~A~", "~A~ / ~A~", "A - A.to(T)", "A[:, None] - A[None]", "A - A.floor()",
    "A.ceil() - A", "~A~ - ~A~.amax(D, True)", "A - A.amax(D)", "A - A.amin(D, True)", "A.max() - ~A~",
    "A - A.max(D, True)[0]", "A - A.logsumexp(D, True)", "A - A.abs()", "A - A.relu()", "A.clamp(min=K) - A",
    "torch.maximum(A, B) - ~A~", "(A + B) - A", "A / (A + B)", "A.abs() / (A.abs() + B.abs())",
    "~A~ / ~A~.sum(D, True)", "A / A.sum()", "A / A.sum(D)", "A / (A.sum(D, True) + K)",
    "A / A.amax(D, True)", "A / A.mean(D, True)", "A / (A.abs() + K)",
    "~A~ / ~A~.norm(dim=D, keepdim=True).clamp(min=K)", "A / (A.norm(P, D, True) + K)",
    "F.normalize(A, P, D)", "~A~ * ((~A~ * ~A~).mean(D, True) + K).rsqrt()",
    "A / ((A * A).sum(D, True) + K).sqrt()", "A * (A.to(T).pow(2).mean(D, True) + K).rsqrt()",
    "A * (A.abs().amax(D, True) * K + K).reciprocal()", "A / (A.abs().max() / K).clamp(min=K)",
    "A.softmax(D).amax(D)", "A.softmax(D).sum(D)", "A.softmax(D).max()", "(A - A.amax(D, True)).exp().sum(D)",
    "A.gather(-1, A.argsort(-1)) - A.amax(D, True)", "A.gather(0, A.argmin(0, True)) - ~A~",
    "A * A.sigmoid()", "A + (A == 0)", "A * M", "A * M + B * ~M", "A * A.sign()", "A - segment(A, 'amax')[i]",
    "A - segment(A, 'amin')[j]", "A / segment(A, 'sum')[i]", "segment(A, 'amax')[i]",
    "~A~ / (segment(A, 'sum') + K).index_select(0, i)", "A - segment(~A~, 'amax').index_select(D, i)",
    "torch.zeros_like(A).index_add(D, i, A).index_select(D, i) - A", "A.gather(D, A.argsort(D)) - A",
    "torch.zeros_like(A).scatter_add(D, A.argsort(D), B)", "A[i] - A[j]", "A[i] * A.index_select(D, i)",
    "i.unique(return_inverse=True)[1].bincount()", "(~A~ == ~A~).to(A.dtype)", "(~A~ < ~A~).to(A.dtype)",
    "~A~ + (-~A~.amax(D, True))", "-A + ~A~", "A - (-B)", "A + (-A).t()", "torch.add(A, B, alpha=-1)",
    "K - (-A)", "A * K - A.amax(D, True) * K", "A / K - ~A~.amax(D, True) / K", "A - A.topk(1, D)[0]",
    "((~A~ - ~A~.amax(D, True)) * K).exp().sum(D)", "((A + -A.amax(D, True)) / B).exp().mean(D)",
    "torch.where(A R K, K, A)", "torch.where(A R 1, A, 1)", "A.masked_fill(A R 0, 0)", "A.clamp(min=B)",
    "torch.where(~(A R B), A, B)", "torch.maximum(torch.tensor(K), A)", "torch.tensor(K) * A",
    "F.one_hot(i, len(i)).sum(0).to(A.dtype)[i]", "i.bincount(minlength=len(i))[j]", "i.bincount()[i]",
    "torch.zeros_like(A).index_put((i,), A.abs(), accumulate=True)[i] - A.abs()",
    "torch.zeros_like(A).index_add(0, i, A * 0 + K).to(T)[i]", "(segment(A, 'amax') + K).relu()[i]",
    "~A~ + B - ~A~ * B", "A.sigmoid() - A.sigmoid() * B + B",
]  # fmt: skip
SELECTING = [
    "torch.where(M, E, K)", "torch.where(A R K, E, K)", "torch.where(A R K, K, E)", "E[A R K]",
    "torch.where(M, A, B)", "torch.where(M, E, K)", "torch.where(M, K, E)", "E.masked_fill(M, K)", "E[M]",
    "torch.where(A > K, E, K)", "torch.where(A != 0, E, K)", "torch.where(A > B, A - B, K)", "A[M] / B[M]",
    "E.masked_select(M)", "A[M].sum()", "A[M].mean()", "A[M.any(D)]", "A[:, M.all(D)]",
    "A[M.nonzero(as_tuple=True)]", "A[torch.where(M)[0][:, None], torch.where(M)[1]]", "A[M.to(torch.uint8)]",
    "M.sum()", "M.nonzero()", "A.unique()", "A.index_put((M,), B.max().to(A.dtype))", "A[M].sum() / M.sum()",
    "A[M].expand(2, -1)", "A[: M.sum().item()]", "A * B.max().item()", "A / max(M.sum().item(), 1)",
    "A / A.shape[0]", "A + float(B.min())", "A[i.max().item() - 1 :]", "torch.arange(A.shape[0])",
    "torch.ones(A.shape[0]).sum()", "A[1:] - A[:-1]", "A[: len(B) - 2]", "A[i - 1]",
    "A + (B.max().item() + K - B.min().item())", "A.new_ones(int(M.sum())).cumsum(0)", "A[M] + B[0]",
]  # fmt: skip
MASKS = [
    "~A~ R K", "~A~ R K", "A R B", "A R ~A~", "A.abs() R K", "A + K R K", "A * K R K", "K - A R K",
    "A / K R K", "-A R K", "A.to(T) R K", "A * B R 0", "A * A R 0", "A - B R 0", "A.bool()", "A.isnan()",
    "A.isfinite()", "A.isinf()", "~(A R K)", "(A R K) & (B R K)", "(A R K) | (A R K)", "(A R K) ^ (B R K)",
    "(A R K) & (A R K)", "A.amax(D, True) R K", "A R B.max()", "(A R K).to(T) R K", "torch.logical_and(A, B)",
    "A.sqrt() R K",
]  # fmt: skip
CONDITIONS = [
    "M.any()", "M.all()", "not M.any()", "A.max() R K", "A.min() R K", "A.abs().max() R K", "A.sum() R K",
    "M.sum() R K", "A.max().item() R K", "not A.min().item() R K", "A[M].numel() R K", "M.any(D).all()",
    "A[M].any()", "(A[M] R K).all()", "A.shape[0] R K", "M[0].all()", "A.max() R B.min()", "(i R K).all()",
    "(A R B).all()",
]  # fmt: skip
STATEMENTS = [
    "assert Q", "assert Q", "V = E if Q else E", "if Q: V = A * K\nelse: V = A - B", "if Q: raise ValueError",
    "V = A.clone(); V[M] = K", "V = A.clone(); ~V~.mul_(K)", "V = A.clone(); w = ~V~; V.add_(K); V = w - V",
    "V = A.clone(); ~V~.copy_(~B~)", "V = A.clone(); V[0] = B[1]; V = V - A", "V = A.clone(); V[M] += B[M]",
    "V = ~A~.contiguous(); V.clamp_(min=K)", "V = ~A~.reshape(-1); V[0] = K", "~A~.add_(B)", "~A~.fill_(K)",
    "V = A.clone(); w = A.clone(); ~V~.fill_(1); ~w~.fill_(1); V = V - w", "V = A.clone(); V.t_(); V = V - A",
    "V = torch.autograd.grad((E).sum(), x, retain_graph=True)[0]",
]  # fmt: skip
UPDATES = [
    "state.b = row(A)", "state.b.copy_(row(A))", "state.b.add_(K)", "state.b.mul_(K).add_(row(A))",
    "state.b[0] = row(A)[1]", "state.b = (state.b + 1) % 3", "state.b = torch.maximum(state.b, row(A))",
    "state.b.fill_(K)", "state.b = state.b * 0.5 + row(A) * 0.5",
]  # fmt: skip
VIEWS = [
    ".t()", ".t()", ".flip(0)", "[0]", "[:, 1]", "[:1]", "[:, 1:2]", "[None]", ".diagonal()", ".roll(1, 0)",
    "[i]", ".reshape(-1, 3)", ".t().reshape(-1, 3)", ".clone()", ".unbind(1)[2]", ".split(1)[1]",
    ".narrow(0, 1, 1)", ".unfold(0, 1, 2)[0].t()", ".unfold(0, 1, 2)[1].t()", ".as_strided((3,), (1,), 1)",
    ".as_strided((3,), (2,))", ".expand(3, 3)",
]  # fmt: skip
WORDS = {
    "K": ["0", "0", "1", "1", "2", "-1", "3", "100", "-2"],
    "D": ["0", "-1"],
    "R": ["<", "<=", ">", ">=", "==", "!="],
    "P": ["1", "2", "3", "inf"],
    "T": [
        f"torch.{name}" for name in ("half", "bfloat16", "float", "double", "int8", "uint8", "int32", "int64")
    ],
}
