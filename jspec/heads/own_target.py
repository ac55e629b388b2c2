from jspec.heads.files.own_target import loading_target_of  # noqa: F401
