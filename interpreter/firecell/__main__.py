from firecell._cli.main import main

raise SystemExit(main())
