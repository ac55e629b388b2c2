from jspec.heads.files.drafting import HEAD_DRAFTERS, HeadLoader, drafter_of, load_mtp_drafter  # noqa: F401
