from rewardsteer.cli import main

raise SystemExit(main())
