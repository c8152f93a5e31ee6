"""The launchers, which import no TileLang."""
