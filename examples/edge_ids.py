"""`row * n + col` in int32 is right for small graphs. fxlint solves for the size at which it wraps.

    fxlint check examples/edge_ids.py:edge_ids --dim N=1..100000 \\
        --input "row=int32[E] in 0..N-1" --input "col=int32[E] in 0..N-1" --input n=N

That reports int-overflow from N = 46,341. The same command is quiet with `--dim N=1..40000`, and
for `fixed_edge_ids`.
"""


def edge_ids(row, col, n):
    return row * n + col


def fixed_edge_ids(row, col, n):
    return row.long() * n + col
