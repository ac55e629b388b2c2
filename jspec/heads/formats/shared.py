from jspec.heads.formats.reading import card_of_export  # noqa: F401
from jspec.heads.formats.writing import stored_variables  # noqa: F401
