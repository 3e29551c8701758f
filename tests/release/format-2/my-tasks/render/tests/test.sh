if [ "$(cat note)" = hi ]; then echo 1; else echo 0; fi > "$SANDLOOP_VERIFIER/reward.txt"
