from .module import FineTuneModule as FineTuneModule
