"""ANTs' side of `raw.anatomy`, in antspyx's own environment: TEMPLATE T1 MASK LABELS WARP OUT."""

import json
import sys
import time
from pathlib import Path

import ants
import numpy as np

REGISTRATIONS = {
    "default": {},
    "correlation": {"syn_metric": "CC", "syn_sampling": 2, "reg_iterations": (40, 20, 5)},
}


def main():
    template, t1, mask, labels = map(ants.image_read, sys.argv[1:5])
    warp, out, seconds = sys.argv[5], Path(sys.argv[6]), {}

    def timed(name, function, *args, **options):
        start, result = time.perf_counter(), function(*args, **options)
        seconds[name] = time.perf_counter() - start
        return result

    def save_labels(name, transforms):
        moved = ants.apply_transforms(template, labels, transforms, "nearestNeighbor")
        moved.to_file(str(out / f"{name}.nii.gz"))

    mask = ants.copy_image_info(t1, mask)
    brain = timed("n4", ants.n4_bias_field_correction, t1, mask) * mask
    # Unless the brightest hundredth is clipped, vessels can take the white matter's class.
    values = brain.numpy()
    clipped = brain.new_image_like(np.minimum(values, np.percentile(values[mask.numpy() > 0], 99)))
    found = timed("atropos", ants.atropos, clipped, mask, i="kmeans[3]", m="[0.2,1x1x1]", c="[5,0]")
    found["segmentation"].to_file(str(out / "atropos.nii.gz"))
    for name, options in REGISTRATIONS.items():
        found = timed(name, ants.registration, template, brain, "SyN", random_seed=1, **options)
        save_labels(name, found["fwdtransforms"])
    save_labels("affine", found["fwdtransforms"][1:])
    save_labels("ours", [warp])
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
