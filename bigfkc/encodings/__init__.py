"""How the cells of a mixed or untidy table become coordinates. Each encoding is part of the stored model."""
