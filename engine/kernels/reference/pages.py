"""Copies whole pages between the KV pool and host memory."""

from torch import Tensor


def copy_pages(
    pool: Tensor,  # [planes, pages, words]
    host: Tensor,  # [host pages, planes, words]
    pairs: Tensor,  # [count, 2] int32: a page, and a host page
    *,
    to_host: bool,
) -> None:
    pages, host_pages = pairs.unbind(1)
    if to_host:
        host[host_pages] = pool[:, pages].transpose(0, 1)
    else:
        pool[:, pages] = host[host_pages].transpose(0, 1)
