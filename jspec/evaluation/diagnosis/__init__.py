"""Why a drafter fails: `survey` measures, `findings` counts, and `answers` is what users call."""
