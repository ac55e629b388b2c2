from jspec.deploy.check import check_head  # noqa: F401
