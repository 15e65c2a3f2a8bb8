"""verl's keys that mean the same as one of our options. Drop-in names read them; recipes must agree with them."""

VERL_DUAL_CLIP = 3.0

# Option name -> key under `actor`. In `abc`, eps1 and eps3 are the upper bounds.
CLIP_KEYS = {
    "clip_low": "clip_ratio_low",
    "clip_high": "clip_ratio_high",
    "dual_clip": "clip_ratio_c",
    "eps1": "clip_ratio_high",
    "eps2": "clip_ratio_low",
    "eps3": "clip_ratio_high",
    "eps4": "clip_ratio_low",
}
