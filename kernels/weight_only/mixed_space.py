from workbench.core import Space


def space(problem, machine):
    return Space(
        block_m=64,
        block_n=128,
        block_k=128,
        stages=4,
        warpgroups=2,
        cluster_n=1,
        cluster_k=1,
        prefetch=8,
        exact=0,
        batch=32,
    )
