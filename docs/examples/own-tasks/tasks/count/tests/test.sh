if [[ $(< "$SANDLOOP_LAST_OUTPUT") =~ ^4( fruit.txt)?$ ]]; then
  reward=1
else
  reward=0
fi
echo $reward > "$SANDLOOP_VERIFIER/reward.txt"
