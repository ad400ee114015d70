from keras_mmunfold.cli.main import main

raise SystemExit(main())
