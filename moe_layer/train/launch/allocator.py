"""How a job sets up torch's CUDA allocator."""

import os


def grow_in_place() -> None:
    """Lets segments grow, so that a job can fill the GPU without fragments. Call it before CUDA starts.

    Settings of the user's own are kept.
    """
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
