from jspec.deploy.export import export_head  # noqa: F401
