"""The loaders whose states are kept in `formats/states-2-links.json`. Never change one.

The states were saved before budgets had bounds by hop, and before negatives avoided links.
"""

from functools import partial

import numpy as np

import jbatch

USERS = np.arange(120) * 7 % 31
ITEMS = np.arange(120) ** 2 % 13
SHOP = {
    "n_node": {"user": 31, "item": 13},
    "senders": {
        "user__buys__item": USERS[:60],
        "item__rev_buys__user": ITEMS[:60],
        "user__views__item": USERS,
        "item__rev_views__user": ITEMS,
    },
    "receivers": {
        "user__buys__item": ITEMS[:60],
        "item__rev_buys__user": USERS[:60],
        "user__views__item": ITEMS,
        "item__rev_views__user": USERS,
    },
}
PURCHASES = {"user__buys__item": np.c_[USERS, ITEMS][:60]}
RING_LINKS = np.array([(node, (node + step) % 20) for node in range(20) for step in (1, -1)])
RING = {"num_nodes": 20, "edge_index": RING_LINKS.T}
SKEWED = {"num_nodes": 200, "edge_index": [np.arange(900) * 7 % 200, 200 // np.r_[2:902] ** 0.5]}
SKEWED["edge_index"] = np.array(SKEWED["edge_index"], int)

make_loader = partial(jbatch.NeighborLoader, batch_size=4, shuffle=True)
LOADERS = {
    "shop": partial(make_loader, SHOP, [3, 2], seeds=PURCHASES, negatives=2),
    "shop unsampled": partial(make_loader, SHOP, [-1], seeds=PURCHASES, negatives=1),
    "ring unsampled": partial(make_loader, RING, [-1], seeds=RING_LINKS, batch_size=40),
    "skewed unsampled": partial(make_loader, SKEWED, [-1, -1], shuffle=False),
}
