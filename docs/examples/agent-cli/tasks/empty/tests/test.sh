if [[ -f done.txt && ! -s done.txt ]]; then
  reward=1
else
  reward=0
fi
echo $reward > "$SANDLOOP_VERIFIER/reward.txt"
