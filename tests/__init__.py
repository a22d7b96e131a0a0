from tests import standin

if standin.IS_ACTIVE:
    standin.install()
